// The exact product of two int8 matrices on mma.sync, for few rows.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pending_run.cuh"

namespace bnb::cuda {

// d[8, 8] += a[8, 16] @ b[8, 16].T, the one int8 shape that every generation has.
__device__ __forceinline__ void mma_int8(int (&d)[2], uint32_t a, uint32_t b) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1])
      : "r"(a), "r"(b));
}

constexpr int kCodeWarps = 8;

// A thread block owns 16 weight rows, and its warps share the reduction. As in the 4-bit kernel, a lane loads
// consecutive weights and the activations that meet them. It ends with
// `finish.template tile<kRows, 16>(first row, first feature, sum)`, where `sum(r, f)` is one of the tile's.
template <int kRows, bool kRagged, class Finish>
__global__ void __launch_bounds__(32 * kCodeWarps)
    product_codes_kernel(MatmulInt8 args, const __grid_constant__ Finish finish) {
  constexpr int kLoads = kRows > 8 ? 2 : 4;
  __shared__ int partial[kCodeWarps][kRows][16];
  const auto row_tiles = uint32_t(ceil_div(args.m, kRows));
  const int first_row = blockIdx.x % row_tiles * kRows;
  const int first_feature = blockIdx.x / row_tiles * 16;
  const int warp = warp_index();
  const int lane = threadIdx.x % 32;
  const int depth = int(args.k);
  const auto* weight = static_cast<const uint8_t*>(args.weight.data);

  int sums[2][kRows / 8][2] = {};
  for (int start = warp * kLoads * 64; start < depth; start += kCodeWarps * kLoads * 64) {
    PendingRun<1, kRagged> w[kLoads][2] = {};
    Vector<uint32_t, 4> x[kLoads][kRows / 8] = {};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int k = start + load * 64 + lane % 4 * 16;
      if (k >= depth) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        w[load][half].load(weight + lesser(first_feature + 8 * half + lane / 4, args.n - 1) * depth + k,
                           weight + args.n * depth);
      }
#pragma unroll
      for (int r = 0; r < kRows / 8; ++r) {
        const int row = first_row + 8 * r + lane / 4;
        if (row < args.m)
          x[load][r] = static_cast<const Vector<uint32_t, 4>*>(args.input.data)[row * ceil_div(depth, 16) + k / 16];
      }
    }
#pragma unroll
    for (int i = 0; i < kLoads * 4; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * (kRows / 8); ++j) {
        mma_int8(sums[j % 2][j / 2], w[i / 4][j % 2].word(i % 4), x[i / 4][j / 2][i % 4]);
      }
    }
  }

#pragma unroll
  for (int j = 0; j < 4 * (kRows / 8); ++j) {
    partial[warp][j / 4 * 8 + lane % 4 * 2 + j % 2][j / 2 % 2 * 8 + lane / 4] = sums[j / 2 % 2][j / 4][j % 2];
  }
  __syncthreads();
  finish.template tile<kRows, 16>(first_row, first_feature, [&](int r, int f) {
    int sum = 0;
    for (const auto& of_warp : partial) sum += of_warp[r][f];
    return sum;
  });
}

// The input's rows are aligned, and padded with zeros, to 16 bytes. The weight's may be anywhere.
template <int kRows = 8, class Finish>
void product_codes(Context& context, const MatmulInt8& args, const Finish& finish) {
  if constexpr (kRows < 32) {
    if (args.m > kRows) return product_codes<2 * kRows>(context, args, finish);
  }
  const Grid grid{unsigned(ceil_div(args.m, kRows) * ceil_div(args.n, 16)), 32 * kCodeWarps};
  if (args.k % 16 == 0 && is_aligned(args.weight, 16))
    return launch<product_codes_kernel<kRows, false, Finish>>(context, grid, args, finish);
  launch<product_codes_kernel<kRows, true, Finish>>(context, grid, args, finish);
}

}  // namespace bnb::cuda
