// The two formats of a weight behind one interface, which reads groups of 32 along a row. Rows count through a whole
// stack of experts. Unless `kRagged`, the codes are aligned and k is a multiple of 32.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pending_run.cuh"

namespace bnb::cuda {

template <bool kRagged>
class Stored4 {
 public:
  struct Table {
    float values[16];
    float nested_map[256];
    float offset;
  };
  struct Group {
    PendingRun<1, kRagged> codes;
    uint32_t stored[1 + kRagged];  // a scale, or its code
    float nested_absmax[1 + kRagged];
    int in_first_block;  // 32 or more if no second block is needed, and odd if the group starts at a low nibble
  };

  Stored4(const Weight4& weight, int64_t rows, int64_t k)
      : packed_(static_cast<const uint8_t*>(weight.packed.data)),
        end_(packed_ + ceil_div(rows * k, 2)),
        scales_(view_of(weight.scales)),
        codebook_(*weight.codebook),
        k_(k) {}

  // For a whole thread block, before a barrier.
  __device__ __forceinline__ void fill(Table& table) const {
    if (threadIdx.x < 16) table.values[threadIdx.x] = codebook_.values[threadIdx.x];
    if (!nested()) return;
    for (int i = threadIdx.x; i < 256; i += blockDim.x) table.nested_map[i] = scales_.nested_map[i];
    if (threadIdx.x == 0) table.offset = *scales_.offset;
  }

  __device__ __forceinline__ void load(Group& group, int64_t row, int64_t column) const {
    const uint64_t element = row * k_ + column;
    group.codes.load(packed_ + element / 2, end_, element % 2 != 0);
    const uint64_t first_block = element >> scales_.block_shift;
    group.in_first_block = int(((first_block + 1) << scales_.block_shift) - element);
    const bool crosses = group.in_first_block < lesser(32, k_ - column);
    if (!crosses) group.in_first_block |= 32;
#pragma unroll
    for (int i = 0; i < 1 + kRagged; ++i) {
      if (i == 1 && !crosses) break;
      const uint64_t block = first_block + i;
      if (nested()) {
        group.stored[i] = static_cast<const uint8_t*>(scales_.absmax)[block];
        group.nested_absmax[i] = scales_.nested_absmax[block >> kNestedShift4bit];
      } else {
        group.stored[i] = static_cast<const uint32_t*>(scales_.absmax)[block];
      }
    }
  }

  // Calls `take(part, eight weights)` four times. Past the row's end they are no worse than its last block's.
  template <class Take>
  __device__ __forceinline__ void decode(const Group& group, const Table& table, const Take& take) const {
    float scales[1 + kRagged];
#pragma unroll
    for (int i = 0; i < 1 + kRagged; ++i) {
      scales[i] = nested() ? nested_scale(table.nested_map[group.stored[i]], group.nested_absmax[i], table.offset)
                           : float_of(group.stored[i]);
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      uint32_t codes = group.codes.word(part);
      if (kRagged && (group.in_first_block & 1) != 0) {
        codes = (codes << 4 & 0xf0f0f0f0U) | (__funnelshift_r(codes, group.codes.word(part + 1), 12) & 0x0f0f0f0fU);
      }
      Vector<float, 8> weights;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale = 8 * part + i < group.in_first_block ? scales[0] : scales[kRagged];
        weights[i] = table.values[codes >> 4 * (i ^ 1) & 15] * scale;
      }
      take(part, weights);
    }
  }

 private:
  __device__ __forceinline__ bool nested() const { return scales_.nested_map != nullptr; }

  const uint8_t* packed_;
  const uint8_t* end_;
  ScaleView scales_;
  Codebook4 codebook_;
  int64_t k_;
};

template <bool kRagged>
class StoredInt8 {
 public:
  struct Table {};
  struct Group {
    PendingRun<2, kRagged> codes;
    float absmax;
  };

  StoredInt8(const WeightInt8& weight, int64_t rows, int64_t k)
      : codes_(static_cast<const uint8_t*>(weight.codes.data)),
        end_(codes_ + rows * k),
        absmax_(static_cast<const float*>(weight.absmax.data)),
        k_(k) {}

  __device__ __forceinline__ void fill(Table& /*table*/) const {}

  __device__ __forceinline__ void load(Group& group, int64_t row, int64_t column) const {
    group.codes.load(codes_ + row * k_ + column, end_);
    group.absmax = absmax_[row];
  }

  template <class Take>
  __device__ __forceinline__ void decode(const Group& group, const Table& /*table*/, const Take& take) const {
    const float step = int8_step(group.absmax);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      Vector<float, 8> weights;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // A byte in a float's mantissa is an exact conversion, at several times the converter's rate.
        const uint32_t codes = group.codes.word(2 * part + i / 4) ^ 0x80808080U;
        weights[i] = (float_of(__byte_perm(codes, 0x4b000000U, 0x7650 + i % 4)) - (0x1p23F + 128)) * step;
      }
      take(part, weights);
    }
  }

 private:
  const uint8_t* codes_;
  const uint8_t* end_;
  const float* absmax_;
  int64_t k_;
};

// These call `body` with the weight's reader.
template <class Body>
void with_stored(const Grouped& args, const Weight4& weight, const Body& body) {
  const int64_t rows = args.experts * args.n;
  if (args.k % 32 == 0 && is_aligned(weight.packed, 16)) return body(Stored4<false>(weight, rows, args.k));
  body(Stored4<true>(weight, rows, args.k));
}

template <class Body>
void with_stored(const Grouped& args, const WeightInt8& weight, const Body& body) {
  const int64_t rows = args.experts * args.n;
  if (args.k % 32 == 0 && is_aligned(weight.codes, 16)) return body(StoredInt8<false>(weight, rows, args.k));
  body(StoredInt8<true>(weight, rows, args.k));
}

}  // namespace bnb::cuda
