// Which kernel serves a 4-bit product.
#include "cuda/product_4bit.h"

#include "cuda/hopper_costs.h"
#include "cuda/kernels.h"

namespace bnb::cuda {
namespace {

enum class Family { kPanels, kFp32, kMma, kMmaOrWgmma };

Family choose(const Gpu& gpu, const Product4& args) {
  if (args.transposed || !is_addressable(args.weight.packed.data, args.n, args.k)) return Family::kPanels;
  if (!has_tensor_cores(gpu, args.dtype) || args.k % 32 != 0) {
    // Where decoding once, for a GEMM with or without tensor cores, catches up.
    const int64_t most_rows = (has_tensor_cores(gpu, args.dtype) ? 12 : 48) / (args.k % 8 == 0 ? 1 : 2);
    return args.m <= most_rows ? Family::kFp32 : Family::kPanels;
  }
  if (gpu.hopper) {
    // With this many rows, decoding once is a small price for cuBLAS's tiles, which need aligned outputs.
    const int64_t most_rows = args.n % 8 != 0 ? 1 << 16 : args.n * args.k <= 8 << 20 ? 8192 : 2048;
    return args.m <= most_rows ? Family::kMmaOrWgmma : Family::kPanels;
  }
  return args.m <= 128 ? Family::kMma : Family::kPanels;
}

}  // namespace

Route route_4bit(Context& context, const Product4& args) {
  const Gpu gpu = use_gpu(context.device);
  const DType dtype = has_tensor_cores(gpu, args.dtype) ? args.dtype : DType::f32;
  // Few rows are what generation has, and it should not need room for a dense weight. cuBLAS's fp32 kernels need all
  // the outputs at once to fill the GPU.
  const bool few_rows = args.m <= 128;
  const bool cuts_depth = few_rows && dtype == DType::f32;
  return {.fused = choose(gpu, args) != Family::kPanels,
          .panel_dtype = dtype,
          .panel_bytes = few_rows ? greater(16 << 20, cuts_depth ? (args.n + 8) * (args.k + 8) : 0) : 512 << 20,
          .granule = dtype == DType::f32 ? 1 : 8,
          .cuts_depth = cuts_depth};
}

void product_4bit(Context& context, const Product4& args) {
  const Gpu gpu = use_gpu(context.device);
  const Family family = choose(gpu, args);
  if (family == Family::kFp32) return product_4bit_fp32(context, args);
#ifdef BNB_HOPPER
  if (family == Family::kMmaOrWgmma && args.m > 4) {
    const WgmmaChoice best = best_wgmma(gpu, args);
    if (args.m > 16 || best.time < mma_time(gpu, args, plan_mma(gpu, args)))
      return product_4bit_wgmma(context, gpu, args, best.plan);
  }
#endif
  product_4bit_mma(context, gpu, args, plan_mma(gpu, args));
}

}  // namespace bnb::cuda
