#include "cuda/copy_rows.h"
#include "cuda/tiles.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;

// A thread block has a stretch of one row.
struct Stretch {
  int64_t row;
  int64_t column;

  __device__ explicit Stretch(int64_t length) {
    const auto across = uint32_t(ceil_div(length, kThreads));
    row = blockIdx.x / across;
    column = int64_t{blockIdx.x % across} * kThreads + threadIdx.x;
  }

  static Grid grid(int64_t rows, int64_t length) { return {unsigned(rows * ceil_div(length, kThreads)), kThreads}; }
};

template <class T>
__global__ void __launch_bounds__(kThreads) widen_kernel(const T* input, int64_t depth, float* padded, int64_t pitch) {
  const auto [row, column] = Stretch(pitch);
  if (column < pitch) padded[row * pitch + column] = column < depth ? float(input[row * depth + column]) : 0.0F;
}

template <class T>
__global__ void __launch_bounds__(kThreads) add_parts_kernel(const __grid_constant__ Tiles tiles) {
  const Grouped& args = tiles.args;
  const auto [row, column] = Stretch(tiles.outputs);
  const auto* routes = static_cast<const uint64_t*>(args.routes.data);
  if (column >= tiles.outputs || (routes != nullptr && routes[row] >= args.experts)) return;
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < tiles.blocks.y; ++split)
    sum += tiles.parts[(split * args.m + row) * tiles.outputs + column];
  static_cast<T*>(args.output.data)[row * tiles.outputs + column] = T(sum);
}

// The stages of one split, such that the busiest multiprocessor has the fewest.
int64_t best_split(int64_t resident, int64_t tiles, int64_t stages, int64_t part_bytes) {
  constexpr int64_t kMostPartBytes = 16 << 20;
  constexpr int kStartAndEnd = 4;  // in stages
  const auto time = [&](int64_t ways) {
    return ceil_div(tiles * ways, resident) * (ceil_div(stages, ways) + kStartAndEnd) + (ways > 1 ? kStartAndEnd : 0);
  };
  int64_t best = 1;
  for (int64_t ways = 2; ways <= lesser(64, kMostPartBytes / part_bytes); ++ways) {
    if (time(ways) < time(best)) best = ways;
  }
  return ceil_div(stages, best);
}

}  // namespace

Tiles::Tiles(Context& context, const Gpu& gpu, const Grouped& product, DType dtype, const TileShape& shape)
    : args(product),
      routes{.tile_rows = shape.rows, .most_tiles = int(ceil_div(product.m, shape.rows)), .fan = 1},
      outputs(product.transposed ? product.k : product.n),
      depth(product.transposed ? product.n : product.k),
      input_pitch(round_up(depth, 8)),
      across(uint32_t(ceil_div(outputs, kTileOutputs))),
      parts(nullptr) {
  int64_t row_tiles = routes.most_tiles;
  if (args.routes.data != nullptr) {
    routes = sort_routes(context, gpu, args, shape.rows);
    row_tiles = greater(row_tiles, int64_t(experts_reached(args) + 0.5));
  }
  const int64_t rows = args.m / args.fan;
  if (dtype != args.dtype) {
    args.input = context.allocate(context, rows * input_pitch * size_of(dtype));
    with_16bit_dtype(args.dtype, [&]<class T>(T) {
      launch<widen_kernel<T>>(context, Stretch::grid(rows, input_pitch), static_cast<const T*>(product.input.data),
                              depth, static_cast<float*>(args.input.data), input_pitch);
    });
  } else if (input_pitch != depth) {
    args.input =
        padded_copy(context, {args.input, rows, depth * size_of(dtype), {}, rows, input_pitch * size_of(dtype)});
  }
  const int64_t part_bytes = args.m * outputs * int64_t{sizeof(float)};
  split_depth = shape.stage_depth * best_split(shape.resident * gpu.multiprocessors, row_tiles * across,
                                               ceil_div(depth, shape.stage_depth), part_bytes);
  blocks = dim3(routes.most_tiles * across, unsigned(ceil_div(depth, split_depth)));
  if (blocks.y > 1) parts = static_cast<float*>(context.allocate(context, blocks.y * part_bytes).data);
}

void Tiles::add_parts(Context& context) const {
  if (parts == nullptr) return;
  with_dtype(args.dtype,
             [&]<class T>(T) { launch<add_parts_kernel<T>>(context, Stretch::grid(args.m, outputs), *this); });
}

}  // namespace bnb::cuda
