// Sharing a product among thread blocks. The steps of all tiles form one sequence, and each block takes an
// equal run of it: whole tiles, a fraction of one, or anything between. A tile that several blocks share is
// left as fp32 pieces, which a second kernel adds in a fixed order.
#pragma once

#include "cuda/interleave.cuh"

namespace bnb::cuda {

struct Schedule {
  static constexpr bool kKnownEarly = true;  // before the kernel ahead has ended

  Strands strands;
  int tile_features;
  int tile_rows;  // shared evenly, since the copy engine is slow on rows past a matrix's end
  int row_tiles;
  int tiles;
  int tile_steps;
  int block_steps;
  float* pieces = nullptr;  // [blocks + tiles - 1][tile_rows][tile_features]

  Schedule(int64_t rows, int64_t features, int64_t k, int most_rows, int tile_features, int block_steps)
      : strands(Strands::of(k)),
        tile_features(tile_features),
        tile_rows(int(even_share(rows, most_rows))),
        row_tiles(int(ceil_div(rows, most_rows))),
        tiles(row_tiles * int(strands.tiles(features, tile_features))),
        tile_steps(strands.steps(k)),
        block_steps(block_steps) {}

  struct Segment {
    int tile;
    int first_step;
    int end_step;
  };

  __host__ __device__ int blocks() const { return (tiles * tile_steps + block_steps - 1) / block_steps; }
  __host__ bool shares_tiles() const { return block_steps % tile_steps != 0; }
  __device__ int first_feature(int tile) const { return strands.first_row(tile / row_tiles, tile_features); }
  __device__ int first_row(int tile) const { return tile % row_tiles * tile_rows; }

  // Block and tile only ever rise along the sequence, so their sum names a piece.
  __device__ float* piece(int block, int tile) const {
    return pieces + int64_t{block + tile} * tile_rows * tile_features;
  }

  __device__ Segment segment_at(int position) const {
    const int tile = position / tile_steps;
    const int start = tile * tile_steps;
    return {tile, position - start, min(tile_steps, int(blockIdx.x + 1) * block_steps - start)};
  }

  template <class Body>
  __device__ __forceinline__ void for_each_segment(const Body& body) const {
    const int end = min(int(blockIdx.x + 1) * block_steps, tiles * tile_steps);
    for (int position = blockIdx.x * block_steps; position < end;) {
      const Segment segment = segment_at(position);
      body(segment);
      position += segment.end_step - segment.first_step;
    }
  }
};

template <class T>
struct Result {
  T* output;
  const T* bias;
  int rows;
  int features;
};

constexpr int kGatherThreads = 128;

template <class T>
__global__ void __launch_bounds__(kGatherThreads, 16) gather_pieces_kernel(Schedule schedule, Result<T> result) {
  const int tile = blockIdx.x;
  const int first_block = tile * schedule.tile_steps / schedule.block_steps;
  const int last_block = ((tile + 1) * schedule.tile_steps - 1) / schedule.block_steps;
  const int element = (blockIdx.y * kGatherThreads + threadIdx.x) * 4;
  const int row_in_tile = element / schedule.tile_features;
  const int row = schedule.first_row(tile) + row_in_tile;
  const int apart = schedule.strands.count();
  const int feature = schedule.first_feature(tile) + element % schedule.tile_features * apart;
  await_previous_kernel();
  if (first_block == last_block || row_in_tile >= schedule.tile_rows || row >= result.rows ||
      feature >= result.features)
    return;

  Vector<float, 4> sums{};
  if (result.bias != nullptr) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = float(result.bias[min(feature + i * apart, result.features - 1)]);
  }
  // Loads go out in batches: one at a time, each would wait for L2.
  constexpr int kBatch = 4;
  for (int block = first_block; block <= last_block; block += kBatch) {
    Vector<float, 4> pieces[kBatch] = {};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (block + j <= last_block) pieces[j] = load_floats<4>(schedule.piece(block + j, tile) + element);
    }
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) sums[i % 4] += pieces[i / 4][i % 4];
  }
  const StrandedResults layout{schedule.strands, result.features};
  T* output = result.output + int64_t{row} * layout.pitch() + layout.column(feature);
  if (layout.pitch() % 4 == 0) return store_floats(output, sums);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (feature + i < result.features) output[i] = T(sums[i]);
  }
}

inline void allocate_pieces(Context& context, Schedule& schedule) {
  if (!schedule.shares_tiles()) return;
  const int64_t pieces = schedule.blocks() + schedule.tiles - 1;
  const int64_t bytes = pieces * schedule.tile_rows * schedule.tile_features * sizeof(float);
  schedule.pieces = static_cast<float*>(context.allocate(context, bytes).data);
}

template <class T>
void gather_pieces(Context& context, const Gpu& gpu, const Schedule& schedule, const Result<T>& result) {
  if (!schedule.shares_tiles()) return;
  const int64_t elements = lesser(schedule.tile_rows, result.rows) * schedule.tile_features;
  const dim3 blocks(schedule.tiles, unsigned(ceil_div(elements, 4 * kGatherThreads)));
  launch<gather_pieces_kernel<T>>(
      context, {.blocks = blocks, .threads = kGatherThreads, .early = gpu.overlaps_kernels()}, schedule, result);
}

}  // namespace bnb::cuda
