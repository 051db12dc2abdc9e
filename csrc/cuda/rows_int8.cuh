// Quantizing a matrix by rows, and setting its outlier columns aside, without the host. It takes two passes with
// a barrier between them, since a code depends on its whole row and its whole column. The grid is cooperative.
#pragma once

#include <cooperative_groups.h>

#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"

namespace bnb::cuda {

// An outlier column becomes one to three bf16 columns that add up to it exactly, whatever its dtype.
template <class T>
constexpr int kOutlierTerms = std::is_same_v<T, nv_bfloat16> ? 1
                              : std::is_same_v<T, half>      ? 2
                                                             : 3;

// The input's outlier columns, side by side. Both lists are padded with zeros to a multiple of 16.
struct Outliers {
  int* count;
  int* columns;
  nv_bfloat16* values;
  int64_t pitch;
};

struct QuantizedRows {
  int8_t* codes;
  int64_t pitch;  // padded with zeros to 16 if it exceeds the row
  float* absmax;
  bool* outlier_columns;  // optional
  Outliers outliers;      // optional
};

// A warp's unit of work is a slab of 256 columns of a group of rows.
template <class T>
struct RowQuantizer {
  static constexpr int kSlab = 256;
  static constexpr int kBatch = 8;  // rows on their way from memory at once

  const T* input;
  int rows;
  int columns;
  float limit;
  int slabs;
  int groups;
  int group_rows;
  bool aligned;
  uint32_t* slab_largest;   // [rows][slabs]
  uint8_t* group_outliers;  // [groups][slabs][32], a bit for each column
  QuantizedRows result{};

  RowQuantizer(const Buffer& matrix, int64_t row_count, int64_t column_count, float threshold, int warps)
      : input(static_cast<const T*>(matrix.data)),
        rows(int(row_count)),
        columns(int(column_count)),
        limit(outlier_limit(threshold)),
        slabs(int(ceil_div(columns, kSlab))),
        aligned(columns % 8 == 0 && is_aligned(matrix, 16)) {
    group_rows = int(ceil_div(ceil_div(rows, greater(warps / slabs, 1)), kBatch) * kBatch);
    groups = int(ceil_div(rows, group_rows));
  }

  // Lays the scratch out in a workspace. `take(bytes)` returns the next part of it.
  template <class Take>
  void place_scratch(const Take& take) {
    slab_largest = static_cast<uint32_t*>(take(int64_t{rows} * slabs * 4));
    group_outliers = static_cast<uint8_t*>(take(int64_t{groups} * slabs * 32));
  }

  __device__ __forceinline__ void run() const {
    for_each_unit([&](int slab, int group) { scan(slab, group); });
    cooperative_groups::this_grid().sync();
    for_each_unit([&](int slab, int group) { encode(slab, group); });
  }

 private:
  using Raw = Vector<uint32_t, 2 * sizeof(T)>;

  // Units go to different multiprocessors first.
  template <class Body>
  __device__ __forceinline__ void for_each_unit(const Body& body) const {
    for (int unit = warp_index() * gridDim.x + blockIdx.x; unit < slabs * groups;
         unit += gridDim.x * (blockDim.x / 32)) {
      body(unit % slabs, unit / slabs);
    }
  }

  static __device__ __forceinline__ float at(const Raw& raw, int i) {
    return float(reinterpret_cast<const T*>(raw.items)[i]);
  }

  __device__ __forceinline__ void load(Raw (&batch)[kBatch], int first_row, int column) const {
    if (aligned) {
#pragma unroll
      for (int r = 0; r < kBatch; ++r) {
        const bool inside = first_row + r < rows && column < columns;
        batch[r] = inside ? *reinterpret_cast<const Raw*>(input + int64_t{first_row + r} * columns + column) : Raw{};
      }
      return;
    }
#pragma unroll
    for (int r = 0; r < kBatch; ++r) {
      batch[r] = load_ragged<8>(input + int64_t{first_row + r} * columns + column,
                                first_row + r < rows ? columns - column : 0);
    }
  }

  __device__ __forceinline__ void scan(int slab, int group) const {
    const int lane = threadIdx.x % 32;
    uint32_t found = 0;
    for (int row = group * group_rows; row < min(rows, (group + 1) * group_rows); row += kBatch) {
      Raw batch[kBatch];
      load(batch, row, slab * kSlab + lane * 8);
#pragma unroll
      for (int r = 0; r < kBatch; ++r) {
        if (row + r >= rows) break;
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (is_outlier(at(batch[r], i), limit)) {
            found |= 1U << i;
          } else {
            largest = max(largest, magnitude_bits(at(batch[r], i)));
          }
        }
        largest = warp_max(largest);
        if (lane == 0) slab_largest[int64_t{row + r} * slabs + slab] = largest;
      }
    }
    group_outliers[(int64_t{group} * slabs + slab) * 32 + lane] = uint8_t(found);
  }

  // Returns this lane's first place among the outlier columns, and the number of them up to the slab's end.
  __device__ __forceinline__ int2 count_outliers(int slab, uint32_t mine) const {
    const int lane = threadIdx.x % 32;
    int before = 0;
    for (int half_slab = lane; half_slab < 2 * slab; half_slab += 32) {
      uint4 bits{};
#pragma unroll 8
      for (int group = 0; group < groups; ++group) {
        const uint4 more = reinterpret_cast<const uint4*>(group_outliers)[int64_t{group} * slabs * 2 + half_slab];
        bits = {bits.x | more.x, bits.y | more.y, bits.z | more.z, bits.w | more.w};
      }
      before += __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
    }
    int through = __popc(mine);
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      before += __shfl_xor_sync(kAllLanes, before, lanes);
      const int lower = __shfl_up_sync(kAllLanes, through, lanes);
      if (lane >= lanes) through += lower;
    }
    return {before + through - __popc(mine), before + __shfl_sync(kAllLanes, through, 31)};
  }

  __device__ __forceinline__ void set_outliers_aside(int slab, int group, uint32_t mine) const {
    constexpr int kTerms = kOutlierTerms<T>;
    const Outliers& to = result.outliers;
    const int lane = threadIdx.x % 32;
    const int first_row = group * group_rows;
    const int end_row = min(rows, first_row + group_rows);
    const int2 places = count_outliers(slab, mine);
    // The slab's outlier columns, listed across the lanes, so that a row of them is copied at once.
    const int first = __shfl_sync(kAllLanes, places.x, 0);
    const int count = places.y - first;
    for (int item = lane; item - lane < count * (end_row - first_row); item += 32) {
      const int place = first + item % count;
      const int row = first_row + item / count;
      int owner = 0;
#pragma unroll
      for (int lanes = 16; lanes > 0; lanes /= 2) {
        if (__shfl_sync(kAllLanes, places.x, owner + lanes) <= place) owner += lanes;
      }
      uint32_t bits = __shfl_sync(kAllLanes, mine, owner);
      for (int skip = place - __shfl_sync(kAllLanes, places.x, owner); skip > 0; --skip) bits &= bits - 1;
      const int column = slab * kSlab + owner * 8 + __ffs(bits) - 1;
      if (row >= end_row) continue;
      float rest = float(input[int64_t{row} * columns + column]);
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        const nv_bfloat16 part = __float2bfloat16_rz(rest);
        to.values[row * to.pitch + place * kTerms + term] = part;
        rest = isinf(rest) ? 0.0F : rest - float(part);
        if (row == 0) to.columns[place * kTerms + term] = column;
      }
    }
    if (slab != slabs - 1) return;
    const int total = places.y * kTerms;
    const int padding = -total & 15;
    for (int item = lane; item < padding * (end_row - first_row); item += 32) {
      to.values[(first_row + item / padding) * to.pitch + total + item % padding] = nv_bfloat16(0.0F);
    }
    if (group == 0 && lane < padding) to.columns[total + lane] = 0;
    if (group == 0 && lane == 0) *to.count = total + padding;
  }

  __device__ __forceinline__ void encode(int slab, int group) const {
    const int lane = threadIdx.x % 32;
    const int column = slab * kSlab + lane * 8;
    uint32_t mine = 0;
    for (int row = group * group_rows; row < min(rows, (group + 1) * group_rows); row += kBatch) {
      Raw batch[kBatch];
      load(batch, row, column);
      uint32_t largest[kBatch] = {};
      for (int s = lane; s < slabs; s += 32) {
#pragma unroll
        for (int r = 0; r < kBatch; ++r)
          largest[r] = max(largest[r], slab_largest[int64_t{min(row + r, rows - 1)} * slabs + s]);
      }
      if (row == group * group_rows) {
#pragma unroll 8
        for (int g = 0; g < groups; ++g) mine |= group_outliers[(int64_t{g} * slabs + slab) * 32 + lane];
      }
      const auto kept_bytes = [](uint32_t bits) { return ~(((bits & 15) * 0x204081 & 0x1010101) * 255); };
#pragma unroll
      for (int r = 0; r < kBatch; ++r) {
        if (row + r >= rows) break;
        const float absmax = float_of(warp_max(largest[r]));
        if (column == 0) result.absmax[row + r] = absmax;
        const float multiplier = int8_multiplier(absmax);
        const auto code = [&](int i) { return int8_code_bits(at(batch[r], i), multiplier); };
        const uint2 codes{low_bytes(code(0), code(1), code(2), code(3)) & kept_bytes(mine),
                          low_bytes(code(4), code(5), code(6), code(7)) & kept_bytes(mine >> 4)};
        int8_t* to = result.codes + (row + r) * result.pitch + column;
        if (result.pitch % 8 == 0) {
          if (column < result.pitch) *reinterpret_cast<uint2*>(to) = codes;
        } else {
          store_ragged<8>(to, {codes.x, codes.y}, columns - column);
        }
      }
    }
    if (result.outlier_columns != nullptr && group == 0) {
      for (int i = 0; i < min(8, columns - column); ++i) result.outlier_columns[column + i] = (mine >> i & 1) != 0;
    }
    if (result.outliers.count != nullptr && (slab == slabs - 1 || __any_sync(kAllLanes, mine != 0))) {
      set_outliers_aside(slab, group, mine);
    }
  }
};

// Sizes a workspace with one call of `place`, then fills its pointers in with a second.
template <class Place>
Buffer allocate_parts(Context& context, const Place& place) {
  uintptr_t end = 0;
  const auto take = [&end](int64_t bytes) {
    return reinterpret_cast<void*>((end += ceil_div(bytes, 128) * 128) - ceil_div(bytes, 128) * 128);
  };
  place(take);
  const Buffer workspace = context.allocate(context, int64_t(end));
  end = reinterpret_cast<uintptr_t>(workspace.data);
  place(take);
  return workspace;
}

constexpr int kRowQuantizerThreads = 512;

template <class T>
__global__ void __launch_bounds__(kRowQuantizerThreads, 1)
    quantize_rows_kernel(const __grid_constant__ RowQuantizer<T> quantizer) {
  quantizer.run();
}

template <class T>
void launch_row_quantizer(Context& context, const Gpu& gpu, const RowQuantizer<T>& quantizer) {
  const auto blocks = unsigned(lesser(gpu.multiprocessors, int64_t{quantizer.slabs} * quantizer.groups));
  launch<quantize_rows_kernel<T>>(context, {.blocks = blocks, .threads = kRowQuantizerThreads, .cooperative = true},
                                  quantizer);
}

}  // namespace bnb::cuda
