// The one way that kernels start: on the call's stream, and checked.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <atomic>

#include "cuda/device.h"

namespace bnb::cuda {

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  // The kernel may start before the one ahead of it ends, and calls await_previous_kernel().
  bool early = false;
  // All blocks run at once, and may wait for each other.
  bool cooperative = false;
};

template <auto kKernel, class... Arguments>
void launch(const Context& context, const Grid& grid, const Arguments&... arguments) {
  static std::atomic<bool> allowed[kMaxDevices];
  if (grid.shared_bytes > 48 << 10 && !allowed[context.device]) {
    int most = 0;
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, context.device), "query the GPU");
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "allow shared memory");
    allowed[context.device] = true;
  }
  cudaLaunchAttribute mode{.id = grid.early ? cudaLaunchAttributeProgrammaticStreamSerialization
                                            : cudaLaunchAttributeCooperative};
  (grid.early ? mode.val.programmaticStreamSerializationAllowed : mode.val.cooperative) = 1;
  const cudaLaunchConfig_t config{grid.blocks,
                                  grid.threads,
                                  size_t(grid.shared_bytes),
                                  static_cast<cudaStream_t>(context.stream),
                                  &mode,
                                  grid.early || grid.cooperative ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launch a kernel");
}

// The kernel ahead may have written any input, so only L2 prefetches may touch global memory before this.
// It also lets the next kernel start its own preparations.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// True in one lane of a converged warp. Unlike a test of the lane, it lets the compiler use uniform
// registers.
__device__ __forceinline__ bool elect_one() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected;
  asm volatile("{\n .reg .pred p;\n elect.sync _|p, 0xffffffff;\n selp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
#else
  return threadIdx.x % 32 == 0;
#endif
}

// Any range; it is cut to whole units of 16 bytes, of which the first is always fetched.
__device__ __forceinline__ void prefetch_to_l2(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(reinterpret_cast<uintptr_t>(address) & ~uintptr_t{15}),
      "r"(max(bytes & ~15U, 16U)));
#endif
}

// These call `body` with a value of the element type.
template <class Body>
void with_16bit_dtype(DType dtype, const Body& body) {
  dtype == DType::f16 ? body(half{}) : body(nv_bfloat16{});
}

template <class Body>
void with_dtype(DType dtype, const Body& body) {
  dtype == DType::f32 ? body(float{}) : with_16bit_dtype(dtype, body);
}

inline bool is_aligned(const Buffer& buffer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(buffer.data) % bytes == 0;
}

}  // namespace bnb::cuda
