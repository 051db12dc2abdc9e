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
  float* absmax;
  bool* outlier_columns;  // optional
  Outliers outliers;      // optional
};

template <class T>
struct EightValues {
  Vector<uint32_t, 2 * sizeof(T)> words;

  __device__ __forceinline__ float operator[](int i) const { return float_at<T>(words, i); }

  // Sets a bit for each outlier, and returns the largest magnitude_bits of the rest.
  __device__ __forceinline__ uint32_t scan(float limit, uint32_t& outliers) const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (is_outlier((*this)[i], limit)) {
        outliers |= 1U << i;
      } else {
        largest = max_magnitude(largest, (*this)[i]);
      }
    }
    return largest;
  }

  __device__ __forceinline__ uint2 codes(float multiplier, uint32_t outliers) const {
    const auto four = [&](int first) {
      const auto code = [&](int i) { return int8_code_bits((*this)[first + i], multiplier); };
      const uint32_t cleared = ((outliers >> first & 15) * 0x204081 & 0x1010101) * 255;  // each bit becomes a byte
      return low_bytes(code(0), code(1), code(2), code(3)) & ~cleared;
    };
    return {four(0), four(4)};
  }
};

// A bit for each column. Every thread block keeps a copy in shared memory.
using ColumnMask = uint32_t[kMaxInt8Depth / 32];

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
    group_rows = int(round_up(ceil_div(rows, greater(warps / slabs, 1)), kBatch));
    groups = int(ceil_div(rows, group_rows));
  }

  // Lays the scratch out in a workspace. `take(bytes)` returns the next part of it.
  template <class Take>
  void place_scratch(const Take& take) {
    slab_largest = static_cast<uint32_t*>(take(int64_t{rows} * slabs * 4));
    group_outliers = static_cast<uint8_t*>(take(int64_t{groups} * slabs * 32));
  }

  __device__ __forceinline__ void run(ColumnMask& mask) const {
    const bool has_limit = limit > 0;
    for (int i = threadIdx.x; has_limit && i < slabs * 8; i += blockDim.x) mask[i] = 0;
    for_each_unit([&](int slab, int group) { scan(slab, group); });
    cooperative_groups::this_grid().sync();
    if (has_limit) merge_outliers(mask);
    for_each_unit([&](int slab, int group) { encode(slab, group, has_limit ? mask : nullptr); });
  }

 private:
  using Raw = EightValues<T>;

  // Units go to different multiprocessors first.
  template <class Body>
  __device__ __forceinline__ void for_each_unit(const Body& body) const {
    for (int unit = warp_index() * gridDim.x + blockIdx.x; unit < slabs * groups;
         unit += gridDim.x * (blockDim.x / 32)) {
      body(unit % slabs, unit / slabs);
    }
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
    const Vector<Raw, kBatch> loaded =
        load_unaligned(input + int64_t{first_row} * columns + column, columns, rows - first_row, columns - column);
#pragma unroll
    for (int r = 0; r < kBatch; ++r) batch[r] = loaded[r];
  }

  // Out of line, to keep the usual path short. It takes a whole batch, so that its loads overlap.
  static __device__ __noinline__ Vector<Raw, kBatch> load_unaligned(const T* from, int64_t pitch, int rows_left,
                                                                    int columns_left) {
    Vector<Vector<T, 8>, kBatch> loaded;
#pragma unroll
    for (int i = 0; i < kBatch * 8; ++i) {
      loaded[i / 8][i % 8] = i / 8 < rows_left && i % 8 < columns_left ? from[i / 8 * pitch + i % 8] : T(0.0F);
    }
    Vector<Raw, kBatch> words;
    memcpy(&words, &loaded, sizeof(words));
    return words;
  }

  // For a whole warp, whose codes are consecutive. A lane stores the aligned unit in which its own begin.
  static __device__ __noinline__ void store_unaligned(int8_t* to, uint2 codes, int columns_left) {
    const int lane = threadIdx.x % 32;
    const int skipped = reinterpret_cast<uintptr_t>(to) % 8;
    const uint64_t own = uint64_t{codes.y} << 32 | codes.x;
    const uint64_t before = __shfl_up_sync(kAllLanes, own, 1);
    const int count = min(kSlab, columns_left + 8 * lane);
    if (lane > 0 && columns_left >= 8 - skipped)
      *reinterpret_cast<uint64_t*>(to - skipped) = own << 8 * skipped | before >> 1 >> (63 - 8 * skipped);
    // The first and the last unit go byte by byte, from eight lanes each.
    const int byte = (lane < 8 ? 0 : (count + skipped) / 8 * 8 - 8) + lane - skipped;
    const uint64_t source = __shfl_sync(kAllLanes, own, byte >> 3);
    if (lane < 16 && byte >= 0 && byte < count) to[byte - 8 * lane] = int8_t(source >> 8 * (byte & 7));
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
        const uint32_t largest = warp_max(batch[r].scan(limit, found));
        if (lane == 0) slab_largest[int64_t{row + r} * slabs + slab] = largest;
      }
    }
    group_outliers[(int64_t{group} * slabs + slab) * 32 + lane] = uint8_t(found);
  }

  __device__ __forceinline__ void merge_outliers(ColumnMask& mask) const {
    constexpr int kAtOnce = 8;
    for (int first = threadIdx.x; first < groups * slabs * 2; first += kAtOnce * blockDim.x) {
      Vector<uint32_t, 4> bits[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int part = first + i * blockDim.x;
        if (part < groups * slabs * 2) bits[i] = reinterpret_cast<const Vector<uint32_t, 4>*>(group_outliers)[part];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if ((bits[i][0] | bits[i][1] | bits[i][2] | bits[i][3]) == 0) continue;
        uint32_t* words = mask + (first + i * blockDim.x) % (slabs * 2) * 4;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (bits[i][j] != 0) atomicOr(words + j, bits[i][j]);
        }
      }
    }
    __syncthreads();
  }

  // Returns this lane's first place among the outlier columns, and the number of them up to the slab's end.
  __device__ __forceinline__ int2 count_outliers(int slab, const uint32_t* mask, uint32_t mine) const {
    const int lane = threadIdx.x % 32;
    int before = 0;
    for (int word = lane; mask != nullptr && word < 8 * slab; word += 32) before += __popc(mask[word]);
    before = warp_sum(before);
    const int through = warp_running_sum(__popc(mine));
    return {before + through - __popc(mine), before + __shfl_sync(kAllLanes, through, 31)};
  }

  __device__ __forceinline__ void set_outliers_aside(int slab, int group, const uint32_t* mask, uint32_t mine) const {
    constexpr int kTerms = kOutlierTerms<T>;
    const Outliers& to = result.outliers;
    const int lane = threadIdx.x % 32;
    const int first_row = group * group_rows;
    const int end_row = min(rows, first_row + group_rows);
    const int2 places = count_outliers(slab, mask, mine);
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

  __device__ __forceinline__ void encode(int slab, int group, const uint32_t* mask) const {
    const int lane = threadIdx.x % 32;
    const int column = slab * kSlab + lane * 8;
    const uint32_t mine = mask != nullptr ? reinterpret_cast<const uint8_t*>(mask)[slab * 32 + lane] : 0;
    for (int row = group * group_rows; row < min(rows, (group + 1) * group_rows); row += kBatch) {
      Raw batch[kBatch];
      load(batch, row, column);
      uint32_t largest[kBatch] = {};
      for (int s = lane; s < slabs; s += 32) {
#pragma unroll
        for (int r = 0; r < kBatch; ++r)
          largest[r] = max(largest[r], slab_largest[int64_t{min(row + r, rows - 1)} * slabs + s]);
      }
#pragma unroll
      for (int r = 0; r < kBatch; ++r) {
        if (row + r >= rows) break;
        const float absmax = float_of(warp_max(largest[r]));
        if (column == 0) result.absmax[row + r] = absmax;
        const uint2 codes = batch[r].codes(int8_multiplier(absmax), mine);
        int8_t* to = result.codes + int64_t{row + r} * columns + column;
        if (columns % 8 == 0) {
          if (column < columns) *reinterpret_cast<uint2*>(to) = codes;
        } else {
          store_unaligned(to, codes, columns - column);
        }
      }
    }
    if (result.outlier_columns != nullptr && group == 0) {
      for (int i = 0; i < min(8, columns - column); ++i) result.outlier_columns[column + i] = (mine >> i & 1) != 0;
    }
    if (result.outliers.count != nullptr && (slab == slabs - 1 || __any_sync(kAllLanes, mine != 0))) {
      set_outliers_aside(slab, group, mask, mine);
    }
  }
};

// Sizes a workspace with one call of `place`, then fills its pointers in with a second.
template <class Place>
Buffer allocate_parts(Context& context, const Place& place) {
  uintptr_t end = 0;
  const auto take = [&end](int64_t bytes) {
    return reinterpret_cast<void*>((end += round_up(bytes, 128)) - round_up(bytes, 128));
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
  __shared__ ColumnMask mask;
  quantizer.run(mask);
}

template <class T>
void launch_row_quantizer(Context& context, const Gpu& gpu, const RowQuantizer<T>& quantizer) {
  const auto blocks = unsigned(lesser(gpu.multiprocessors, int64_t{quantizer.slabs} * quantizer.groups));
  launch<quantize_rows_kernel<T>>(context, {.blocks = blocks, .threads = kRowQuantizerThreads, .cooperative = true},
                                  quantizer);
}

}  // namespace bnb::cuda
