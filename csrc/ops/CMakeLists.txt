add_library(operators MODULE
  call.cpp
  checks.cpp
  padding.cpp
  scales.cpp
  routes.cpp
  weight_4bit.cpp
  quantize_4bit.cpp
  dequantize_4bit.cpp
  quantize_blockwise.cpp
  dequantize_blockwise.cpp
  linear_4bit.cpp
  linear_4bit_panels.cpp
  linear_4bit_autograd.cpp
  embedding.cpp
  quantize_int8.cpp
  dequantize_int8.cpp
  matmul_int8.cpp
  dequantize_sums.cpp
  linear_int8.cpp
  linear_int8_autograd.cpp
  grouped_linear_int8.cpp
  grouped_linear_int8_autograd.cpp
  autocast.cpp
  optimizer_step.cpp
  paging.cpp
)
set_target_properties(operators PROPERTIES OUTPUT_NAME "operators_torch${BNB_TORCH_VERSION}")
include(torch.cmake)
link_torch(operators)

# at::parallel_for is inline, and silently serial in a file built without OpenMP. The runtime is torch's own.
if(MSVC)
  target_compile_options(operators PRIVATE /openmp /EHs)
elseif(APPLE)
  target_compile_options(operators PRIVATE -Xpreprocessor -fopenmp)
  target_link_libraries(operators PRIVATE omp)
  include(${PROJECT_SOURCE_DIR}/metal/metal.cmake)
  add_metal_backend(operators)
else()
  find_package(OpenMP REQUIRED)
  target_link_libraries(operators PRIVATE OpenMP::OpenMP_CXX)
endif()

install(TARGETS operators LIBRARY DESTINATION lib)
