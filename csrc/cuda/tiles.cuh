// What the two tiled products share: which thread block has which part of a product, and how results leave it.
// A product with few tiles is also split along the reduction, and a second kernel adds the parts in order.
#pragma once

#include "cuda/grouped.h"
#include "cuda/launch.cuh"
#include "cuda/stored_weights.cuh"

namespace bnb::cuda {

constexpr int kTileOutputs = 128;

struct TileShape {
  int rows;
  int stage_depth;
  int resident;  // thread blocks that a multiprocessor runs at once
};

struct Tiles {
  Grouped args;   // whose input has `input_pitch`, and zeros after each row
  Routes routes;  // only `tile_rows` and `fan`, for a plain product
  int64_t outputs;
  int64_t depth;
  int64_t input_pitch;
  int64_t split_depth;
  uint32_t across;
  float* parts;  // [splits][m][outputs], or null
  dim3 blocks;

  // The input becomes `dtype`.
  Tiles(Context& context, const Gpu& gpu, const Grouped& product, DType dtype, const TileShape& shape);
  void add_parts(Context& context) const;

  __device__ uint32_t row_tile() const { return blockIdx.x / across; }
  __device__ bool is_idle() const { return routes.count != nullptr && row_tile() >= *routes.count; }
  __device__ int64_t first_output() const { return int64_t{blockIdx.x % across} * kTileOutputs; }
  __device__ int64_t first_weight_row() const {
    return routes.count != nullptr ? routes.experts[row_tile()] * args.n : 0;
  }
  __device__ int64_t begin() const { return blockIdx.y * split_depth; }
  __device__ int64_t end() const { return lesser(begin() + split_depth, depth); }

  // The output's row for one of the tile's, or -1.
  __device__ int row_at(int i) const {
    const int64_t slot = int64_t{row_tile()} * routes.tile_rows + i;
    return routes.count != nullptr ? routes.slots[slot] : slot < args.m ? int(slot) : -1;
  }

  // `each(put)` calls `put(row, output, sum, next sum)` with even outputs. `Narrow` is the dtype, if that is 16-bit.
  template <class Narrow, class Each>
  __device__ __forceinline__ void store(const Each& each) const {
    const auto store_in = [&]<class T>(T* matrix) {
      each([&](int row, int64_t output, float sum, float next) {
        if (row < 0 || output >= outputs) return;
        if (args.bias.data != nullptr && blockIdx.y == 0) {
          sum += bias_at<Narrow>(output);
          next += bias_at<Narrow>(lesser(output + 1, outputs - 1));
        }
        T* to = matrix + row * outputs + output;
        if (outputs % 2 == 0) return store_floats<2>(to, {sum, next});
        to[0] = T(sum);
        if (output + 1 < outputs) to[1] = T(next);
      });
    };
    if (parts == nullptr && args.dtype != DType::f32) return store_in(static_cast<Narrow*>(args.output.data));
    store_in(parts != nullptr ? parts + blockIdx.y * args.m * outputs : static_cast<float*>(args.output.data));
  }

 private:
  template <class Narrow>
  __device__ float bias_at(int64_t output) const {
    return args.dtype == DType::f32 ? static_cast<const float*>(args.bias.data)[output]
                                    : float(static_cast<const Narrow*>(args.bias.data)[output]);
  }
};

// One thread's group of weights in each stage, on its way from memory.
template <class Weights>
class PendingGroup {
 public:
  // The group is `down` along the reduction from the stage's start, and `across` from the tile's first output.
  __device__ __forceinline__ PendingGroup(const Tiles& tiles, const Weights& weights, bool transposed, int down,
                                          int across)
      : tiles_(tiles),
        weights_(weights),
        transposed_(transposed),
        down_(down),
        output_(tiles.first_output() + across),
        first_row_(tiles.first_weight_row()) {}

  __device__ __forceinline__ void load(int64_t first) {
    inside_ = has(first);
    if (inside_) weights_.load(group_, row(first), column(first));
  }

  // Outside the weight the group is zeros.
  template <class Take>
  __device__ __forceinline__ void decode(const typename Weights::Table& table, const Take& take) const {
    if (inside_) return weights_.decode(group_, table, take);
#pragma unroll
    for (int part = 0; part < 4; ++part) take(part, Vector<float, 8>{});
  }

 private:
  __device__ bool has(int64_t first) const { return first + down_ < tiles_.end() && output_ < tiles_.outputs; }
  __device__ int64_t row(int64_t first) const { return first_row_ + (transposed_ ? first + down_ : output_); }
  __device__ int64_t column(int64_t first) const { return transposed_ ? output_ : first + down_; }

  const Tiles& tiles_;
  const Weights& weights_;
  bool transposed_;
  int down_;
  int64_t output_;
  int64_t first_row_;
  bool inside_;
  typename Weights::Group group_{};
};

}  // namespace bnb::cuda
