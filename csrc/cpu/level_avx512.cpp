#include "cpu/level.h"
#include "cpu/simd_avx512.h"

constinit const bnb::cpu::Kernels bnb::cpu::avx512_kernels = kernels_for<Avx512>();
