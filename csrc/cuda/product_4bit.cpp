// Which kernel serves a 4-bit product.
#include "cuda/product_4bit.h"

#include "cuda/hopper_costs.h"
#include "cuda/kernels.h"

namespace bnb::cuda {
namespace {

enum class Family { kPanels, kTiles, kFp32, kMma, kMmaOrWgmma };

// For any sizes, alignment and direction.
Family general_family(const Context& context, const Gpu& gpu, const Product4& args) {
  if (args.m > 128) return Family::kPanels;
  if (args.dtype == DType::f32 && args.m > 32 && gpu.level > kSm75 && context.allows_tf32()) return Family::kPanels;
  if (!has_tensor_cores(gpu, args.dtype)) return Family::kTiles;
  // Past 64 rows, tiles win only where their loads are aligned. A small weight is soon decoded.
  if (args.m > 64 && (!args.transposed || args.k % 32 != 0)) return Family::kPanels;
  return args.n * args.k > (args.m > 64 ? 32 : 8) << 20 ? Family::kTiles : Family::kPanels;
}

Family choose(const Context& context, const Gpu& gpu, const Product4& args) {
  if (args.transposed || !is_addressable(args.weight.packed.data, args.n, args.k))
    return general_family(context, gpu, args);
  if (!has_tensor_cores(gpu, args.dtype) || !has_strands(args.n, args.k))
    return args.m <= (args.k % 8 == 0 ? 10 : 5) ? Family::kFp32 : general_family(context, gpu, args);
  if (gpu.hopper) return Family::kMmaOrWgmma;
  return args.m <= 128 ? Family::kMma : Family::kPanels;
}

bool is_fused(const Gpu& gpu, Family family, const Product4& args) {
  if (family != Family::kMmaOrWgmma) return family != Family::kPanels;
  if (args.k % 32 != 0) return args.m <= 2048 && strands_beat_panels(gpu, args);
  // cuBLAS's fast tiles need aligned outputs.
  if (args.m <= 128 || args.n % 8 != 0) return args.m <= 1 << 16;
  // With more rows, decoding once is always a small price for them.
  return args.m <= (args.n * args.k <= 8 << 20 ? 8192 : 2048) && wgmma_beats_panels(gpu, args);
}

}  // namespace

Route route_4bit(Context& context, const Product4& args) {
  const Gpu gpu = use_gpu(context.device);
  const bool narrow = has_tensor_cores(gpu, args.dtype);
  // Few rows are what generation has, and it should not need room for a dense weight.
  const bool halves = narrow && args.m <= 128 && !args.transposed;
  return {.fused = is_fused(gpu, choose(context, gpu, args), args),
          .panel_dtype = narrow ? args.dtype : DType::f32,
          .panel_bytes = halves ? greater(16 << 20, (args.n + 64) * (args.k + 64)) : 512 << 20,
          .granule = narrow ? 8 : 1};
}

void product_4bit(Context& context, const Product4& args) {
  const Gpu gpu = use_gpu(context.device);
  const Family family = choose(context, gpu, args);
  if (family == Family::kTiles) return multiply_tiles(context, gpu, as_grouped(args), args.weight);
  if (family == Family::kFp32) return product_4bit_fp32(context, as_grouped(args), args.weight);
#ifdef BNB_HOPPER
  if (family == Family::kMmaOrWgmma && args.m > 4) {
    const WgmmaChoice best = best_wgmma(gpu, args);
    if ((args.m > 16 && args.k % 32 == 0) || best.time < mma_time(gpu, args, plan_mma(gpu, args)))
      return product_4bit_wgmma(context, gpu, args, best.plan);
  }
#endif
  product_4bit_mma(context, gpu, args, plan_mma(gpu, args));
}

}  // namespace bnb::cuda
