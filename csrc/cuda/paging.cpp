// Managed memory, for optimizer state that the driver may move to the host when the GPU is full.
#include "cuda/kernels.h"

namespace bnb::cuda {
namespace {

// CUDA 13 gave the plain names to what CUDA 12 calls _v2.
#if CUDART_VERSION < 13000
#define cudaMemAdvise cudaMemAdvise_v2
#define cudaMemPrefetchAsync cudaMemPrefetchAsync_v2
#endif

cudaMemLocation location(int device, bool host) {
  cudaMemLocation place{};
  place.type = host ? cudaMemLocationTypeHost : cudaMemLocationTypeDevice;
  place.id = device;
  return place;
}

}  // namespace

void* allocate_paged(int device, int64_t bytes) {
  use_gpu(device);
  // Under Windows and WSL, managed memory cannot exceed the GPU's own, and cannot be prefetched.
  int pages_on_demand = 0;
  check(cudaDeviceGetAttribute(&pages_on_demand, cudaDevAttrConcurrentManagedAccess, device), "query the GPU");
  if (pages_on_demand == 0) return nullptr;
  void* data = nullptr;
  check(cudaMallocManaged(&data, bytes), "allocate paged memory");
  check(cudaMemAdvise(data, bytes, cudaMemAdviseSetPreferredLocation, location(device, false)), "place paged memory");
  return data;
}

// It runs in a tensor's destructor, perhaps after the driver has shut down, so a failure is dropped.
void free_paged(void* data) {
  if (cudaFree(data) != cudaSuccess) cudaGetLastError();
}

void prefetch_paged(Context& context, Buffer data, int64_t bytes, bool to_host) {
  use_gpu(context.device);
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, data.data), "query memory");
  if (attributes.type != cudaMemoryTypeManaged) return;
  check(cudaMemPrefetchAsync(data.data, bytes, location(context.device, to_host), 0,
                             static_cast<cudaStream_t>(context.stream)),
        "prefetch paged memory");
}

}  // namespace bnb::cuda
