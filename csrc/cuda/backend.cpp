#include "cuda/kernels.h"

const bnb::Backend* bnb_backend() {
  using namespace bnb::cuda;
  static constexpr bnb::Backend backend{
      .version = bnb::kBackendVersion,
      .levels = "sm75 sm80 sm90",
      .architectures = BNB_CUDA_ARCHITECTURES,
      .cap = cap_level,
      .level = [](int device) -> int { return use_gpu(device).level; },
      .quantize_4bit = quantize_4bit,
      .quantize_8bit = quantize_8bit,
      .dequantize_4bit = dequantize_4bit,
      .dequantize_8bit = dequantize_8bit,
      .route_4bit = route_4bit,
      .product_4bit = product_4bit,
      .grouped_4bit = grouped_4bit,
      .grouped_int8 = grouped_int8,
      .quantize_rows = quantize_rows,
      .quantize_columns = quantize_columns,
      .dequantize_rows = dequantize_rows,
      .matmul_int8 = matmul_int8,
      .dequantize_sums = dequantize_sums,
      .product_int8 = product_int8,
      .optimizer_step = optimizer_step,
      .copy_rows = copy_rows,
      .gemm_dtype = nullptr,
      .paging = {allocate_paged, free_paged, prefetch_paged},
  };
  return &backend;
}
