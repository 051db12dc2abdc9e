// The grouped product for many rows on any GPU's tensor cores, and the transposed one. A piece of the weight is
// decoded into shared memory as it is stored, and ldmatrix reads it in either direction.
#include "cuda/grouped.h"
#include "cuda/mma_item.cuh"
#include "cuda/stored_weights.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = 128;  // routes and outputs of a tile; a warp has 64 by 32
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
  static constexpr int kWeightColumns = kTransposed ? kSide : kDepth;
  T activations[kSide][kDepth + kPadding];
  T weights[kSide * kDepth / kWeightColumns][kWeightColumns + kPadding];
  int routes[kSide];
};

// One thread's share of a stage, on its way from memory: 32 weights, and eight activations of four rows.
template <class T, bool kTransposed, class Stored>
class PendingStage {
  static constexpr int kGroupsAcross = Stage<T, kTransposed>::kWeightColumns / 32;

 public:
  __device__ __forceinline__ void load(const Grouped& args, const Stored& stack, int expert, int first_output,
                                       int first, const int (&input_rows)[4]) {
    const int row = (kTransposed ? first : first_output) + threadIdx.x / kGroupsAcross;
    const int column = (kTransposed ? first_output : first) + threadIdx.x % kGroupsAcross * 32;
    group_ = {};
    if (row < args.n && column < args.k) group_ = stack.group(expert * args.n + row, column);
    const int64_t depth = kTransposed ? args.n : args.k;
    const int at = first + threadIdx.x % 8 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const T* from = static_cast<const T*>(args.input.data) + input_rows[i] * depth + at;
      activations_[i] = input_rows[i] >= 0 && at < depth ? *reinterpret_cast<const uint4*>(from) : uint4{};
    }
  }

  __device__ __forceinline__ void store(Stage<T, kTransposed>& stage, const typename Stored::Table& table) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Vector<float, 8> decoded;
#pragma unroll
      for (int i = 0; i < 8; ++i) decoded[i] = group_.at(table, 8 * word + i);
      store_floats(&stage.weights[threadIdx.x / kGroupsAcross][threadIdx.x % kGroupsAcross * 32 + 8 * word], decoded);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<uint4*>(&stage.activations[32 * i + threadIdx.x / 8][threadIdx.x % 8 * 8]) = activations_[i];
    }
  }

 private:
  typename Stored::Group group_;
  uint4 activations_[4];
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

template <class T, bool kTransposed, class Stored>
__global__ void __launch_bounds__(kThreads, 2)
    grouped_tiled_kernel(Grouped args, const __grid_constant__ Stored stack, Routes routes) {
  __shared__ Stage<T, kTransposed> stage;
  __shared__ typename Stored::Table table;
  const int outputs = int(kTransposed ? args.k : args.n);
  const int across = (outputs + kSide - 1) / kSide;
  const int tile = blockIdx.x / across;
  const int first_output = blockIdx.x % across * kSide;
  if (tile >= *routes.count) return;
  const int expert = routes.experts[tile];
  stack.fill(table);
  if (threadIdx.x < kSide) stage.routes[threadIdx.x] = routes.slots[tile * kSide + threadIdx.x];
  __syncthreads();

  int input_rows[4];
  int strips = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int route = stage.routes[32 * i + threadIdx.x / 8];
    input_rows[i] = route < 0 ? -1 : route / routes.fan;
    strips += stage.routes[first_row_of(i)] >= 0 ? 1 : 0;
  }
  float4 sums[4][4] = {};
  PendingStage<T, kTransposed, Stored> pending;
  pending.load(args, stack, expert, first_output, 0, input_rows);
  for (int next = kDepth, depth = int(kTransposed ? args.n : args.k); next - kDepth < depth; next += kDepth) {
    pending.store(stage, table);
    __syncthreads();
    if (next < depth) pending.load(args, stack, expert, first_output, next, input_rows);
    multiply_stage(stage, strips, sums);
    __syncthreads();
  }

#pragma unroll
  for (int half_strip = 0; half_strip < 8; ++half_strip) {
    const int route = stage.routes[first_row_of(half_strip / 2) + half_strip % 2 * 8 + threadIdx.x % 32 / 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int output = first_output + threadIdx.x / 32 % 4 * 32 + 8 * i + threadIdx.x % 4 * 2;
      const float4 four = sums[half_strip / 2][i];
      if (route >= 0 && output < outputs) {
        store_floats<2>(static_cast<T*>(args.output.data) + int64_t{route} * outputs + output,
                        {half_strip % 2 == 0 ? four.x : four.z, half_strip % 2 == 0 ? four.y : four.w});
      }
    }
  }
}

}  // namespace

template <class Weight>
void grouped_tiled(Context& context, const Gpu& gpu, const Grouped& args, const Weight& weight) {
  const Routes routes = sort_routes(context, gpu, args, kSide);
  const Grid grid{unsigned(routes.most_tiles * ceil_div(args.transposed ? args.k : args.n, kSide)), kThreads};
  auto stack = stored(weight, args.k);
  with_16bit_dtype(args.dtype, [&]<class T>(T) {
    if (args.transposed)
      return launch<grouped_tiled_kernel<T, true, decltype(stack)>>(context, grid, args, stack, routes);
    launch<grouped_tiled_kernel<T, false, decltype(stack)>>(context, grid, args, stack, routes);
  });
}

template void grouped_tiled(Context&, const Gpu&, const Grouped&, const Weight4&);
template void grouped_tiled(Context&, const Gpu&, const Grouped&, const WeightInt8&);

}  // namespace bnb::cuda
