#include "cpu/level.h"
#include "cpu/simd_avx2.h"

constinit const bnb::cpu::Kernels bnb::cpu::avx2_kernels = kernels_for<Avx2>();
