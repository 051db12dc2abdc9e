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

// Whether the kernels that decode into registers can serve it.
bool is_regular(const Gpu& gpu, const Grouped& args, const Buffer& codes) {
  return !args.transposed && is_addressable(args, codes) && has_tensor_cores(gpu, args.dtype);
}

double rows_of_expert(const Grouped& args) { return static_cast<double>(args.m) / experts_reached(args); }

}  // namespace

double experts_reached(const Grouped& args) {
  const auto experts = static_cast<double>(args.experts);
  return experts * (1 - std::pow(1 - 1 / experts, args.m));
}

void grouped_4bit(Context& context, const Grouped& args, const Weight4& weight) {
  const Gpu gpu = use_gpu(context.device);
  const double rows = rows_of_expert(args);
  if (is_regular(gpu, args, weight.packed) && has_strands(args.n, args.k)) {
    // Short strands leave most of a wgmma tile empty.
    const bool suits_wgmma = gpu.hopper && Strands::of(args.k).count() <= greater(1, args.n / 48);
    if (rows <= (suits_wgmma ? 9 : 16)) return grouped_4bit_mma(context, gpu, args, weight);
#ifdef BNB_HOPPER
    if (suits_wgmma) return grouped_wgmma(context, gpu, args, weight, best_grouped_rows(rows));
#endif
  } else if (!args.transposed && is_addressable(args, weight.packed) && args.m < 1 << 16) {
    // Tiles take several launches, which only shared rows and much work repay.
    if (rows <= 2 || args.m * args.n * args.k <= 32 << 20) return product_4bit_fp32(context, args, weight);
  }
  multiply_tiles(context, gpu, args, weight);
}

void grouped_int8(Context& context, const Grouped& args, const WeightInt8& weight) {
  const Gpu gpu = use_gpu(context.device);
#ifdef BNB_HOPPER
  if (gpu.hopper && is_regular(gpu, args, weight.codes) && args.k % 16 == 0)
    return grouped_wgmma(context, gpu, args, weight, best_grouped_rows(rows_of_expert(args)));
#endif
  multiply_tiles(context, gpu, args, weight);
}

}  // namespace bnb::cuda
