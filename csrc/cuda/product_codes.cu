#include "cuda/product_codes.cuh"

#include "cuda/copy_rows.h"
#include "cuda/kernels.h"

namespace bnb::cuda {
namespace {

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

bool matmul_int8(Context& context, const MatmulInt8& given) {
  use_gpu(context.device);
  // Up to here the whole product takes less time than the host needs to call cuBLASLt.
  if (greater(given.n, given.k) >= 1 << 30 ||
      (given.m > 16 && given.m > (1 << 30) / (round_up(given.n, 16) * round_up(given.k, 512))))
    return false;
  MatmulInt8 args = given;
  if (args.k % 16 != 0 || !is_aligned(args.input, 16))
    args.input = padded_copy(context, {args.input, args.m, args.k, {}, args.m, round_up(args.k, 16)});
  product_codes(context, args, StoreSums{static_cast<int*>(args.sums.data), args.m, args.n});
  return true;
}

}  // namespace bnb::cuda
