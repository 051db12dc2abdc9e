// Which kernel serves a grouped 4-bit product.
#include "cuda/grouped_4bit.h"

#include <cmath>

#include "cuda/hopper_costs.h"
#include "cuda/kernels.h"

namespace bnb::cuda {

double experts_reached(const Grouped4& args) {
  const auto experts = static_cast<double>(args.experts);
  return experts * (1 - std::pow(1 - 1 / experts, args.product.m));
}

void grouped_4bit(Context& context, const Grouped4& args) {
  const Gpu gpu = use_gpu(context.device);
  const Product4& product = args.product;
  const bool addressable = is_addressable(product.weight.packed.data, args.experts * product.n, product.k) &&
                           is_addressable(product.input.data, product.m, product.k);
  const double rows = static_cast<double>(product.m) / experts_reached(args);
  if (!addressable || !has_tensor_cores(gpu, product.dtype) || product.k % 32 != 0) {
    if (addressable && !product.transposed && rows <= 12 && product.m < 1 << 16)
      return product_4bit_by_route(context, args);
    return grouped_4bit_fp32(context, gpu, args);
  }

  const bool whole_words = product.n % 8 == 0;
  if (product.transposed) return (whole_words ? grouped_4bit_tiled : grouped_4bit_fp32)(context, gpu, args);
  if (!whole_words || rows <= (gpu.hopper ? 9 : 16)) return grouped_4bit_mma(context, gpu, args);
#ifdef BNB_HOPPER
  if (gpu.hopper) return grouped_4bit_wgmma(context, gpu, args, best_grouped_rows(rows));
#endif
  grouped_4bit_tiled(context, gpu, args);
}

}  // namespace bnb::cuda
