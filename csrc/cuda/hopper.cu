#include <stdexcept>
#include <string>

#include "cuda/hopper.cuh"

namespace bnb::cuda {

CUtensorMap describe_matrix(const void* data, int64_t rows, int64_t row_bytes, int box_rows, int box_bytes,
                            int64_t pitch) {
  // Asked of the runtime, since linking to the driver would keep the library from loading where there is
  // none.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "find cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(row_bytes), cuuint64_t(rows)};
  const auto stride = cuuint64_t(greater(pitch, row_bytes));
  const cuuint32_t box[] = {cuuint32_t(box_bytes), cuuint32_t(box_rows)};
  const cuuint32_t every_element[] = {1, 1};
  const CUtensorMapSwizzle pattern = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap matrix;
  const CUresult status = encode(&matrix, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(data), sizes, &stride,
                                 box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, pattern,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("bnb_ops could not describe a matrix to the GPU: error " + std::to_string(status));
  }
  return matrix;
}

}  // namespace bnb::cuda
