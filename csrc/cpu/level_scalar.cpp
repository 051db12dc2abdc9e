#include "cpu/level.h"
#include "cpu/simd_scalar.h"

constinit const bnb::cpu::Kernels bnb::cpu::scalar_kernels = kernels_for<Scalar>();
