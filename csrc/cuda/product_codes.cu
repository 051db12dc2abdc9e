#include "cuda/product_codes.cuh"

#include "cuda/kernels.h"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    pad_kernel(const uint8_t* codes, int64_t rows, int64_t columns, Vector<uint32_t, 4>* padded, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = i / ceil_div(columns, 16);
  const int64_t column = i * 16 - row * round_up(columns, 16);
  if (i >= count) return;
  PendingRun<1, true> run{};
  if (row < rows) run.load(codes + row * columns + column, codes + rows * columns);
  Vector<uint32_t, 4> words;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const auto inside = uint32_t(greater(0, lesser(columns - column - 4 * j, 4)));
    words[j] = run.word(j) & __funnelshift_lc(~0U, 0, 8 * inside);
  }
  padded[i] = words;
}

struct StoreSums {
  int* sums;
  int64_t m;
  int64_t n;

  template <int kRows, int kFeatures, class Sum>
  __device__ __forceinline__ void tile(int first_row, int first_feature, const Sum& sum) const {
    const int f = threadIdx.x % kFeatures;
    for (int r = threadIdx.x / kFeatures; r < kRows; r += blockDim.x / kFeatures) {
      if (first_row + r < m && first_feature + f < n) sums[(first_row + r) * n + first_feature + f] = sum(r, f);
    }
  }
};

}  // namespace

Buffer padded_codes(Context& context, const Buffer& codes, int64_t rows, int64_t columns) {
  const int64_t count = round_up(rows, 8) * ceil_div(columns, 16);
  const Buffer padded = context.allocate(context, 16 * count);
  launch<pad_kernel>(context, {unsigned(ceil_div(count, kThreads)), kThreads}, static_cast<const uint8_t*>(codes.data),
                     rows, columns, static_cast<Vector<uint32_t, 4>*>(padded.data), count);
  return padded;
}

bool matmul_int8(Context& context, const MatmulInt8& given) {
  use_gpu(context.device);
  // Up to here the whole product takes less time than the host needs to call cuBLASLt.
  if (greater(given.n, given.k) >= 1 << 30 ||
      (given.m > 16 && given.m > (1 << 30) / (round_up(given.n, 16) * round_up(given.k, 512))))
    return false;
  MatmulInt8 args = given;
  if (args.k % 16 != 0 || !is_aligned(args.input, 16)) args.input = padded_codes(context, args.input, args.m, args.k);
  product_codes(context, args, StoreSums{static_cast<int*>(args.sums.data), args.m, args.n});
  return true;
}

}  // namespace bnb::cuda
