// What lets the headers of this folder compile for every backend.
#pragma once

#include <math.h>
#include <stdint.h>

// Internal linkage on the CPU: a copy compiled for AVX must never be the one that baseline code links to.
#ifdef __CUDACC__
#define BNB_FORMAT static __host__ __device__ __forceinline__
#else
#define BNB_FORMAT static inline
#endif

#define BNB_CONSTANT constexpr

namespace bnb {

BNB_FORMAT constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
BNB_FORMAT constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
BNB_FORMAT constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

BNB_FORMAT constexpr uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
BNB_FORMAT constexpr float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Never fused with a sum that follows, so that backends agree. CPU code is built without contraction.
BNB_FORMAT float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// Orders like |value|, with NaN above infinity, so that a maximum keeps a NaN visible.
BNB_FORMAT constexpr uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7fffffffU; }

// `x > just_below(cut)` is `x >= cut`, which lets one comparison serve every tie rule.
BNB_FORMAT constexpr float just_below(float value) {
  if (value == 0) return float_of(0x80000001U);
  return float_of(value > 0 ? bits_of(value) - 1 : bits_of(value) + 1);
}

}  // namespace bnb
