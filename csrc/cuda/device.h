// What the GPU of a call can run, given what was compiled for it and the user's cap.
#pragma once

#include <cuda_runtime_api.h>

#include "backend.h"

namespace bnb::cuda {

// kSm80 stands for every generation from Ampere on, using only what they all have.
enum Level : int { kSm75, kSm80, kSm90 };

struct Gpu {
  Level level;
  bool hopper;  // wgmma, which no later generation has
  int multiprocessors;
  int shared_bytes;  // the most that one thread block may have

  bool overlaps_kernels() const { return level == kSm90; }
};

constexpr int kMaxDevices = 64;

void check(cudaError_t status, const char* what);

// Makes the device current for this library's runtime too. Throws if it cannot run the kernels.
Gpu use_gpu(int device);
void cap_level(int level);

}  // namespace bnb::cuda
