# Torch's own CMake package is not used: under a CUDA build of torch it demands a toolkit, and this needs none.
function(link_torch target)
  # pip keeps torch's headers and libraries in its package, and conda in the environment above it.
  find_path(torch_prefix include/ATen/core/Tensor.h REQUIRED NO_CACHE NO_DEFAULT_PATH
    PATHS "${BNB_TORCH_ROOT}" "${BNB_TORCH_ROOT}/../../../.." "${BNB_TORCH_ROOT}/../../../Library")
  target_include_directories(${target} SYSTEM PRIVATE "${torch_prefix}/include")
  target_link_directories(${target} PRIVATE "${torch_prefix}/lib")
  target_link_libraries(${target} PRIVATE c10 torch_cpu)
endfunction()
