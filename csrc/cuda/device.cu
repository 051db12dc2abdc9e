#include <atomic>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/device.h"

namespace bnb::cuda {
namespace {

std::atomic<int> highest_level{kSm90};

// Its attributes tell which of the compiled architectures the driver picked.
__global__ void probe() {}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the GPU");
  return value;
}

Gpu inspect(int device) {
  const int generation =
      10 * attribute(cudaDevAttrComputeCapabilityMajor, device) + attribute(cudaDevAttrComputeCapabilityMinor, device);
  const std::string gpu = "cuda:" + std::to_string(device) + " is sm" + std::to_string(generation);
  if (generation < 75) throw std::runtime_error("bnb_ops needs a GPU of sm75 (Turing) or later, but " + gpu);

  cudaFuncAttributes compiled{};
  const cudaError_t status = cudaFuncGetAttributes(&compiled, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    throw std::runtime_error(gpu + ", but bnb_ops was built for " BNB_CUDA_ARCHITECTURES
                                   ": reinstall it with this GPU in TORCH_CUDA_ARCH_LIST");
  }
  check(status, "load the kernels");
  const Level level = compiled.ptxVersion >= 90 ? kSm90 : compiled.ptxVersion >= 80 ? kSm80 : kSm75;
#ifdef BNB_HOPPER
  const bool hopper = level == kSm90 && generation == 90;
#else
  const bool hopper = false;
#endif
  return {level, hopper, attribute(cudaDevAttrMultiProcessorCount, device),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("bnb_ops could not ") + what + ": " + cudaGetErrorString(status));
}

Gpu use_gpu(int device) {
  static std::atomic<bool> known[kMaxDevices];
  static Gpu gpus[kMaxDevices];
  static std::mutex mutex;
  check(device < kMaxDevices ? cudaSetDevice(device) : cudaErrorInvalidDevice, "select the GPU");
  if (!known[device]) {
    const std::lock_guard lock(mutex);
    if (!known[device]) gpus[device] = inspect(device);
    known[device] = true;
  }
  Gpu gpu = gpus[device];
  if (const int cap = highest_level; cap < gpu.level) {
    // A cap also imposes the least shared memory that any GPU of that level has.
    gpu.level = static_cast<Level>(cap);
    gpu.shared_bytes = int(lesser(gpu.shared_bytes, (cap == kSm75 ? 64 : 99) << 10));
  }
  gpu.hopper = gpu.hopper && gpu.level == kSm90;
  return gpu;
}

void cap_level(int level) { highest_level = level; }

}  // namespace bnb::cuda
