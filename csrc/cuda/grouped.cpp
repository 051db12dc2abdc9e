// Which kernel serves a grouped product.
#include "cuda/grouped.h"

#include <cmath>

#include "cuda/hopper_costs.h"
#include "cuda/kernels.h"

namespace bnb::cuda {
namespace {

bool is_addressable(const Grouped& args, const Buffer& codes) {
  return cuda::is_addressable(codes.data, args.experts * args.n, args.k) &&
         cuda::is_addressable(args.input.data, args.m, args.k);
}

bool suits_tensor_cores(const Gpu& gpu, const Grouped& args, const Buffer& codes) {
  return is_addressable(args, codes) && has_tensor_cores(gpu, args.dtype) && args.k % 32 == 0;
}

}  // namespace

double experts_reached(const Grouped& args) {
  const auto experts = static_cast<double>(args.experts);
  return experts * (1 - std::pow(1 - 1 / experts, args.m));
}

void grouped_4bit(Context& context, const Grouped& args, const Weight4& weight) {
  const Gpu gpu = use_gpu(context.device);
  const double rows = static_cast<double>(args.m) / experts_reached(args);
  if (!suits_tensor_cores(gpu, args, weight.packed)) {
    if (is_addressable(args, weight.packed) && !args.transposed && rows <= 12 && args.m < 1 << 16)
      return product_4bit_by_route(context, args, weight);
    return grouped_fp32(context, gpu, args, weight);
  }
  const bool whole_words = args.n % 8 == 0;
  if (args.transposed)
    return (whole_words ? grouped_tiled<Weight4> : grouped_fp32<Weight4>)(context, gpu, args, weight);
  if (!whole_words || rows <= (gpu.hopper ? 9 : 16)) return grouped_4bit_mma(context, gpu, args, weight);
#ifdef BNB_HOPPER
  if (gpu.hopper) return grouped_4bit_wgmma(context, gpu, args, weight, best_grouped_rows(rows));
#endif
  grouped_tiled(context, gpu, args, weight);
}

void grouped_int8(Context& context, const Grouped& args, const WeightInt8& weight) {
  const Gpu gpu = use_gpu(context.device);
  const bool tiled = suits_tensor_cores(gpu, args, weight.codes) && args.n % 8 == 0;
  (tiled ? grouped_tiled<WeightInt8> : grouped_fp32<WeightInt8>)(context, gpu, args, weight);
}

}  // namespace bnb::cuda
