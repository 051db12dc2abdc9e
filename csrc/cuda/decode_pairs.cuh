// Decoding weights straight into tensor-core operands, from the checkpoint's own layout.
//
// The weight is the A operand, so that few activation rows cost only a narrow tile. A byte of 4-bit codes becomes a
// pair of 16-bit weights in three instructions: an address, a load from shared memory, and a product with the scale.
#pragma once

#include "cuda/copy_rows.h"
#include "cuda/launch.cuh"
#include "cuda/product_4bit.h"
#include "cuda/strands.h"
#include "cuda/vectors.cuh"

namespace bnb::cuda {

// What a kernel is compiled for. Deciding these at run time doubles the instructions of its inner loop.
template <class Element_, bool kNested_, bool kHalved_>
struct Format {
  using Element = Element_;
  static constexpr int kBits = 4;
  static constexpr bool kNested = kNested_;
  static constexpr bool kHalved = kHalved_;   // the two halves of 64 weights may differ in scale
  static constexpr bool kStranded = kHalved;  // k may be anything
};

// int8 codes, each row of which is one block. Only the wgmma product takes them.
template <class Element_>
struct FormatInt8 : Format<Element_, false, false> {
  static constexpr int kBits = 8;
};

template <class Body>
void with_format(const Grouped& args, const WeightInt8& /*weight*/, const Body& body) {
  with_16bit_dtype(args.dtype, [&]<class T>(T) { body(FormatInt8<T>{}); });
}

template <class Body>
void with_format(const Grouped& args, const Weight4& weight, const Body& body) {
  const bool nested = weight.scales.nested_map.data != nullptr;
  const bool halved = weight.scales.block_shift == 5 || args.k % 64 != 0;
  with_16bit_dtype(args.dtype, [&]<class T>(T) {
    if (nested) return halved ? body(Format<T, true, true>{}) : body(Format<T, true, false>{});
    return halved ? body(Format<T, false, true>{}) : body(Format<T, false, false>{});
  });
}

template <class T>
struct Operands {
  const uint8_t* packed;
  ScaleView scales;
  const T* input;
  const T* bias;
  T* output;
  int m;
  int n;  // of all the experts
  int k;
  uint32_t groups = 1;  // of 32 weights in a row, rounded down
  int group_shift = 0;  // from a group's index in the flat weight to its block's
  T values[16] = {};
  Strands strands;
  uint32_t input_rows = 0;  // of one copy
  uint32_t input_pitch = 0;
  // A last group that is not whole is read from a copy that is.
  uint32_t cut_group = ~0U;
  const uint4* cut_group_copy = nullptr;

  Operands(const Grouped& args, const Weight4& weight) : Operands(args, weight.packed, view_of(weight.scales)) {
    groups = k / 32;
    strands = Strands::of(k);
    group_shift = scales.block_shift - 5;
    for (int i = 0; i < 16; ++i) values[i] = T(weight.codebook->values[i]);
  }
  Operands(const Grouped& args, const WeightInt8& weight) : Operands(args, weight.codes, {weight.absmax.data}) {}

  Operands(const Grouped& args, const Buffer& codes, const ScaleView& scales)
      : packed(static_cast<const uint8_t*>(codes.data)),
        scales(scales),
        input(static_cast<const T*>(args.input.data)),
        bias(static_cast<const T*>(args.bias.data)),
        output(static_cast<T*>(args.output.data)),
        m(int(args.m)),
        n(int(args.experts * args.n)),
        k(int(args.k)),
        input_pitch(k) {}

  // Before a stranded product.
  void shift_input(Context& context, int64_t rows) {
    input_rows = uint32_t(rows);
    if (strands.input_copies() == 1) return;
    input_pitch = uint32_t(round_up(k + 7, 8));
    const CopyRows padding{{const_cast<T*>(input)}, rows, 2 * k, {}, rows, 2 * input_pitch};
    input = static_cast<const T*>(padded_copy(context, padding, strands.input_copies(), 64 >> strands.shift).data);
  }

  void copy_cut_group(Context& context) {
    const int64_t weights = int64_t{n} * k;
    if (weights % 32 == 0) return;
    cut_group = uint32_t(weights / 32);
    const Buffer rest{const_cast<uint8_t*>(packed) + weights / 32 * 16};
    cut_group_copy = static_cast<uint4*>(padded_copy(context, {rest, 1, ceil_div(weights % 32, 2), {}, 1, 16}).data);
  }

  __device__ __forceinline__ float bias_at(int feature) const { return bias != nullptr ? float(bias[feature]) : 0.0F; }
};

template <class F>
__device__ __forceinline__ Strands strands_of(const Operands<typename F::Element>& operands) {
  return F::kStranded ? operands.strands : Strands{};
}

// The index in the flat weight of a row's `group`th group. Past the row's end it is the last one's.
template <class F>
__device__ __forceinline__ uint32_t flat_group(const Operands<typename F::Element>& operands, uint32_t row,
                                               uint32_t group) {
  if constexpr (!F::kStranded) return row * operands.groups + min(group, operands.groups - 1);
  const uint64_t start = uint64_t{row} * uint32_t(operands.k);
  return min(uint32_t(start / 32) + group, uint32_t((start + uint32_t(operands.k - 1)) / 32));
}

// Where the input starts for the strand of one weight row. The column is a multiple of 8, and may be negative.
struct InputOrigin {
  uint32_t row;
  int column;
};

template <class F>
__device__ __forceinline__ InputOrigin input_origin(const Operands<typename F::Element>& operands, uint32_t feature) {
  if constexpr (!F::kStranded) return {0, 0};
  const int lead = feature * operands.k % 32;
  return {operands.strands.copy_for(lead) * operands.input_rows, -(lead & ~7)};
}

struct alignas(16) DecodeTables {
  uint32_t pairs[256][32];  // each byte's two values, once for every lane, so that no banks conflict
  float nested_map[256];

  template <int kThreads, class T>
  __device__ __forceinline__ void fill_pairs(const Operands<T>& operands) {
    static_assert(kThreads % 128 == 0);
    const auto* bits = reinterpret_cast<const uint16_t*>(operands.values);
    const uint32_t second = uint32_t{bits[threadIdx.x / 8 % 16]} << 16;
    const int group = warp_index() / 4;
#pragma unroll
    for (int base = 0; base < 16; base += kThreads / 128) {
      if (16 % (kThreads / 128) != 0 && base + group >= 16) break;
      const uint32_t pair = bits[base + group] | second;
      reinterpret_cast<uint4*>(pairs)[base * 128 + threadIdx.x] = {pair, pair, pair, pair};
    }
  }
};

// The map of nested scales, on its way to the tables.
template <class F>
class PendingMap {
 public:
  __device__ __forceinline__ explicit PendingMap(const ScaleView& scales) {
    if (!F::kNested || threadIdx.x >= 128) return;
    asm volatile("ld.global.f32 %0, [%2];\n ld.global.f32 %1, [%2 + 512];"
                 : "=f"(low_), "=f"(high_)
                 : "l"(scales.nested_map + threadIdx.x));
  }

  __device__ __forceinline__ void store(DecodeTables& tables) const {
    if (!F::kNested || threadIdx.x >= 128) return;
    tables.nested_map[threadIdx.x] = low_;
    tables.nested_map[threadIdx.x + 128] = high_;
  }

 private:
  float low_;
  float high_;
};

template <class T>
class PairDecoder {
 public:
  __device__ explicit PairDecoder(const DecodeTables& tables)
      : column_(shared_address(&tables.pairs[0][threadIdx.x % 32])) {}

  // A dot product with this picks one byte of a word and multiplies it by the table's pitch.
  static __device__ __forceinline__ uint32_t selector(int byte) { return 128U << 8 * byte; }

  __device__ __forceinline__ uint32_t operator()(uint32_t word, uint32_t selector, Pair<T> scale) const {
    uint32_t pair;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(pair) : "r"(__dp4a(word, selector, column_)));
    return as_bits(__hmul2(as_pair<T>(pair), scale));
  }

 private:
  uint32_t column_;
};

// The same for a pair of int8 codes, which need no table: as low mantissa bits they are exact floats.
template <class T>
struct Int8PairDecoder {
  // fp16 has too little range for a step, so its codes come out 128 times smaller.
  static constexpr float kScalePerAbsmax = (std::is_same_v<T, half> ? 128.0F : 1.0F) / 127;

  __device__ explicit Int8PairDecoder(const DecodeTables& /*tables*/) {}

  static __device__ __forceinline__ uint32_t selector(int pair) { return pair % 2 == 0 ? 0x1100 : 0x3322; }

  __device__ __forceinline__ uint32_t operator()(uint32_t word, uint32_t selector, Pair<T> scale) const {
    constexpr bool kHalf = std::is_same_v<T, half>;
    const uint32_t codes = __byte_perm(word, 0, selector);
    // In fp16, 9 + code / 128, less 9. In bf16, 128 + the low seven bits, less 128 or 256.
    const uint32_t sum = kHalf ? (codes & 0x00ff00ff) ^ 0x48804880 : (codes & 0x007f007f) | 0x43004300;
    const uint32_t surplus = kHalf ? 0x48804880 : (codes & 0x00800080) | 0x43004300;
    return as_bits(__hmul2(__hsub2(as_pair<T>(sum), as_pair<T>(surplus)), scale));
  }
};

// A scale on its way from memory. It is loaded a step ahead of its use.
template <class F>
struct PendingScale {
  uint32_t stored;
  float nested_absmax;

  __device__ __forceinline__ void load(const ScaleView& scales, uint32_t block) {
    if constexpr (F::kNested) {
      asm volatile("ld.global.L2::128B.u8 %0, [%1];"
                   : "=r"(stored)
                   : "l"(static_cast<const uint8_t*>(scales.absmax) + block));
      asm volatile("ld.global.f32 %0, [%1];"
                   : "=f"(nested_absmax)
                   : "l"(scales.nested_absmax + (block >> kNestedShift4bit)));
    } else {
      asm volatile("ld.global.L2::128B.u32 %0, [%1];"
                   : "=r"(stored)
                   : "l"(static_cast<const float*>(scales.absmax) + block));
    }
  }

  __device__ __forceinline__ float value(const DecodeTables& tables, float offset) const {
    if (F::kBits == 8) return float_of(stored) * Int8PairDecoder<typename F::Element>::kScalePerAbsmax;
    return F::kNested ? nested_scale(tables.nested_map[stored], nested_absmax, offset) : float_of(stored);
  }
};

template <class F>
__device__ __forceinline__ float offset_of(const ScaleView& scales) {
  return F::kNested ? *scales.offset : 0.0F;
}

// The scales of one step of two rows. Each lane of a quad holds those of 64 weights, and lends them to the
// rest.
template <class F>
struct StepScales {
  uint32_t halves[F::kHalved ? 2 : 1];  // each a pair, of the two rows

  __device__ __forceinline__ uint32_t of_half(int quarter, int half) const {
    return __shfl_sync(kAllLanes, halves[F::kHalved ? half : 0], quarter, 4);
  }

  // Of the step's `group`th 32 weights, where lanes ask for different groups.
  __device__ __forceinline__ uint32_t of_group(int group) const {
    const uint32_t first = of_half(group / 2, 0);
    const uint32_t second = F::kHalved ? of_half(group / 2, 1) : first;
    return group % 2 == 0 ? first : second;
  }
};

template <class F>
struct PendingStepScales {
  using T = typename F::Element;
  static constexpr int kHalves = F::kHalved ? 2 : 1;
  PendingScale<F> scales[kHalves][2];

  // Past the end of a row its last scale repeats.
  __device__ __forceinline__ void load(const Operands<T>& operands, const uint32_t (&rows)[2], int step) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const uint32_t group = step * (kStep / 32) + threadIdx.x % 4 * 2 + half;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scales[half][row].load(operands.scales, flat_group<F>(operands, rows[row], group) >> operands.group_shift);
      }
    }
  }

  __device__ __forceinline__ StepScales<F> value(const DecodeTables& tables, float offset) const {
    StepScales<F> result;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      result.halves[half] = round_pair<T>(scales[half][0].value(tables, offset), scales[half][1].value(tables, offset));
    }
    return result;
  }
};

// One row's scale, in both halves. The multiplier does this for free.
template <class P>
__device__ __forceinline__ P of_row(P scales, int row) {
  return row == 0 ? P(scales.x, scales.x) : P(scales.y, scales.y);
}

// The tiles of all strands together cover a stretch of the weight. This is the first row of one tile's share of it.
template <class F>
__device__ __forceinline__ uint32_t share_to_prefetch(const Operands<typename F::Element>& operands, uint32_t first_row,
                                                      uint32_t rows) {
  if constexpr (!F::kStranded) return first_row;
  return min(first_row + (first_row & (operands.strands.count() - 1)) * (rows - 1), operands.n - 1);
}

// Starts the scales of a tile on their way to L2. For one thread.
template <class F>
__device__ __forceinline__ void prefetch_scales(const Operands<typename F::Element>& operands, uint32_t first_row,
                                                uint32_t rows) {
  const ScaleView& scales = operands.scales;
  first_row = share_to_prefetch<F>(operands, first_row, rows);
  const uint32_t first = flat_group<F>(operands, first_row, 0) >> operands.group_shift;
  const uint32_t count = min(rows, operands.n - first_row) * operands.groups >> operands.group_shift;
  constexpr uint32_t kSize = F::kNested ? 1 : 4;
  prefetch_to_l2(static_cast<const uint8_t*>(scales.absmax) + uint64_t{first} * kSize, count * kSize);
  if constexpr (F::kNested) {
    prefetch_to_l2(scales.nested_absmax + (first >> kNestedShift4bit), (count >> kNestedShift4bit) * 4);
    prefetch_to_l2(scales.nested_map, 1024);
    prefetch_to_l2(scales.offset, 4);
  }
}

}  // namespace bnb::cuda
