// The tiled product on any GPU's tensor cores. A piece of the weight is decoded into shared memory as it is stored,
// and ldmatrix reads it in either direction.
#include "cuda/mma_item.cuh"
#include "cuda/tiles.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 128;  // a warp has 64 of them, and 32 outputs
constexpr int kDepth = 64;
constexpr int kPadding = 8;  // spreads a matrix's rows over the banks

template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const void* row) {
#define BNB_LDMATRIX(mode)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                       \
               : "r"(shared_address(row)))
  if constexpr (kTransposed) {
    BNB_LDMATRIX(".trans");
  } else {
    BNB_LDMATRIX("");
  }
#undef BNB_LDMATRIX
}

template <class T, bool kTransposed>
struct alignas(16) Stage {
  static constexpr int kWeightColumns = kTransposed ? kTileOutputs : kDepth;
  T activations[kRows][kDepth + kPadding];
  T weights[kTileOutputs * kDepth / kWeightColumns][kWeightColumns + kPadding];
  int rows[kRows];
};

// The two halves of the warps take strips of 16 rows in turn, so that they share a tile that is not full.
__device__ __forceinline__ int first_row_of(int strip) { return 32 * strip + warp_index() / 4 * 16; }

template <class T, bool kTransposed>
__device__ __forceinline__ void multiply_stage(const Stage<T, kTransposed>& stage, int strips, float4 (&sums)[4][4]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
    uint32_t b[2][4];
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const int output = warp_index() % 4 * 32 + 16 * pair + lane / 16 * 8;
      load_matrices<kTransposed>(b[pair], kTransposed ? &stage.weights[depth + lane % 16][output]
                                                      : &stage.weights[output + lane % 8][depth + lane / 8 % 2 * 8]);
    }
#pragma unroll
    for (int strip = 0; strip < 4; ++strip) {
      if (strip >= strips) break;
      uint32_t a[4];
      load_matrices<false>(a, &stage.activations[first_row_of(strip) + lane % 16][depth + lane / 16 * 8]);
#pragma unroll
      for (int i = 0; i < 4; ++i) mma_16x8x16<T>(sums[strip][i], a, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
    }
  }
}

template <class T, bool kTransposed, class Weights>
__global__ void __launch_bounds__(kThreads, 2)
    tiles_mma_kernel(const __grid_constant__ Tiles tiles, const __grid_constant__ Weights weights) {
  constexpr int kGroupsInRow = Stage<T, kTransposed>::kWeightColumns / 32;
  __shared__ Stage<T, kTransposed> stage;
  __shared__ typename Weights::Table table;
  if (tiles.is_idle()) return;
  const int row = threadIdx.x / kGroupsInRow;
  const int column = threadIdx.x % kGroupsInRow * 32;
  PendingGroup<Weights> group(tiles, weights, kTransposed, kTransposed ? row : column, kTransposed ? column : row);
  group.load(tiles.begin());
  weights.fill(table);
  if (threadIdx.x < kRows) stage.rows[threadIdx.x] = tiles.row_at(threadIdx.x);
  __syncthreads();

  // Rows past the tile's last are never written, and their sums are dropped.
  int input_rows[4];
  int strips = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output_row = stage.rows[32 * i + threadIdx.x / 8];
    input_rows[i] = output_row < 0 ? -1 : output_row / tiles.routes.fan;
    strips += stage.rows[first_row_of(i)] >= 0 ? 1 : 0;
  }
  uint4 activations[4];
  const auto load_activations = [&](int64_t first) {
    const int64_t at = first + threadIdx.x % 8 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const T* from = static_cast<const T*>(tiles.args.input.data) + input_rows[i] * tiles.input_pitch + at;
      activations[i] = input_rows[i] >= 0 && at < tiles.end() ? *reinterpret_cast<const uint4*>(from) : uint4{};
    }
  };

  float4 sums[4][4] = {};
  load_activations(tiles.begin());
  for (int64_t first = tiles.begin(); first < tiles.end(); first += kDepth) {
    group.decode(table,
                 [&](int part, const auto& decoded) { store_floats(&stage.weights[row][column + 8 * part], decoded); });
    group.load(first + kDepth);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (input_rows[i] >= 0)
        *reinterpret_cast<uint4*>(&stage.activations[32 * i + threadIdx.x / 8][threadIdx.x % 8 * 8]) = activations[i];
    }
    load_activations(first + kDepth);
    __syncthreads();
    if (strips > 0) multiply_stage(stage, strips, sums);
    __syncthreads();
  }

  tiles.store<T>([&](const auto& put) {
#pragma unroll
    for (int half_strip = 0; half_strip < 8; ++half_strip) {
      if (half_strip / 2 >= strips) break;
      const int output_row = stage.rows[first_row_of(half_strip / 2) + half_strip % 2 * 8 + threadIdx.x % 32 / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 four = sums[half_strip / 2][i];
        put(output_row, tiles.first_output() + threadIdx.x / 32 % 4 * 32 + 8 * i + threadIdx.x % 4 * 2,
            half_strip % 2 == 0 ? four.x : four.z, half_strip % 2 == 0 ? four.y : four.w);
      }
    }
  });
}

}  // namespace

template <class Weight>
void tiles_mma(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight) {
  const Tiles tiles(context, gpu, args, args.dtype, {kRows, kDepth, 2});
  const Grid grid{tiles.blocks, kThreads};
  with_stored(args, weight, [&]<class Weights>(const Weights& weights) {
    with_16bit_dtype(args.dtype, [&]<class T>(T) {
      if (args.transposed) return launch<tiles_mma_kernel<T, true, Weights>>(context, grid, tiles, weights);
      launch<tiles_mma_kernel<T, false, Weights>>(context, grid, tiles, weights);
    });
  });
  tiles.add_parts(context);
}

template void tiles_mma(Context&, const Gpu&, const Grouped&, const Weight4&);
template void tiles_mma(Context&, const Gpu&, const Grouped&, const WeightInt8&);

}  // namespace bnb::cuda
