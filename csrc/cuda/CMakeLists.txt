# BNB_CUDA_ARCHITECTURES is in torch's notation, "7.5;9.0+PTX". CMake wants "75-real;90a-real;90-virtual".
set(CMAKE_CUDA_ARCHITECTURES 75) # only for CMake's own check of the compiler
enable_language(CUDA)
find_package(CUDAToolkit 12.6 REQUIRED)

if(NOT BNB_CUDA_ARCHITECTURES AND CUDAToolkit_VERSION VERSION_LESS 12.8)
  set(BNB_CUDA_ARCHITECTURES "7.5;8.0;8.6;9.0+PTX")
elseif(NOT BNB_CUDA_ARCHITECTURES)
  set(BNB_CUDA_ARCHITECTURES "7.5;8.0;8.6;9.0;10.0;12.0+PTX") # sm89 runs the code for sm86
endif()
string(REGEX MATCHALL "[^; ,]+" requested "${BNB_CUDA_ARCHITECTURES}")
set(architectures "")
set(built_architectures "")
foreach(entry IN LISTS requested)
  if(NOT entry MATCHES "^([0-9]+)\\.([0-9])[af]?(\\+PTX)?$")
    message(FATAL_ERROR "'${entry}' is no CUDA architecture: write them as in \"8.6;9.0+PTX\"")
  endif()
  set(number "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
  if(number LESS 75)
    message(WARNING "Skipping ${entry}: bnb_ops needs 7.5 or later")
    continue()
  endif()
  list(APPEND built_architectures ${entry})
  if(CMAKE_MATCH_3)
    list(APPEND architectures ${number}-virtual)
  endif()
  if(number EQUAL 90)
    set(number 90a)
  endif()
  list(APPEND architectures ${number}-real)
endforeach()
if(NOT architectures)
  message(FATAL_ERROR "bnb_ops needs a CUDA architecture of 7.5 or later, not ${BNB_CUDA_ARCHITECTURES}")
endif()
list(REMOVE_DUPLICATES architectures)
list(JOIN built_architectures " " built_architectures)

set(CMAKE_CUDA_STANDARD 20) # nvcc has no C++23 before 13.3
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all;$<$<BOOL:${BNB_WERROR}>:-Werror=all-warnings>>")
add_compile_definitions(BNB_CUDA_ARCHITECTURES="${built_architectures}")
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS})

add_library(kernels_cuda MODULE
  backend.cpp
  device.cu
  copy_rows.cu
  quantize.cu
  dequantize.cu
  hopper_costs.cpp
  product_4bit.cpp
  product_4bit_fp32.cu
  product_4bit_mma.cu
  grouped.cpp
  grouped_4bit_mma.cu
  tiles.cu
  tiles_fp32.cu
  tiles_mma.cu
  routes.cu
  quantize_rows.cu
  quantize_columns.cu
  dequantize_int8.cu
  product_codes.cu
  product_int8.cu
  product_int8_resident.cu
  optimizer.cu
  paging.cpp
)
set_target_properties(kernels_cuda PROPERTIES
  CUDA_ARCHITECTURES "${architectures}"
  OUTPUT_NAME kernels_cuda${CUDAToolkit_VERSION_MAJOR}
)

# MSVC cannot align a tensor map that is passed by value, so there Hopper runs the mma.sync kernels.
if("90a-real" IN_LIST architectures AND NOT MSVC)
  add_library(hopper OBJECT hopper.cu grouped_wgmma.cu product_4bit_wgmma.cu product_int8_wgmma.cu)
  set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(kernels_cuda PRIVATE hopper)
  target_compile_definitions(kernels_cuda PRIVATE BNB_HOPPER)
endif()

install(TARGETS kernels_cuda LIBRARY DESTINATION lib)
