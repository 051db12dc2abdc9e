// What lets the headers of this folder compile for every backend.
#pragma once

#ifdef __METAL_VERSION__
#include <metal_stdlib>
#pragma STDC FP_CONTRACT OFF
#pragma clang diagnostic ignored "-Wc++17-extensions"
// Metal wants to be told where each constant, pointer and reference lives.
#define BNB_CONSTANT constant constexpr
#define BNB_ARGUMENT constant
#define BNB_DEVICE device
#define BNB_THREAD thread
#else
#include <math.h>
#include <stdint.h>
#define BNB_CONSTANT constexpr
#define BNB_ARGUMENT
#define BNB_DEVICE
#define BNB_THREAD
#endif

// Internal linkage on the CPU: a copy compiled for AVX must never be the one that baseline code links to.
#ifdef __CUDACC__
#define BNB_FORMAT static __host__ __device__ __forceinline__
#else
#define BNB_FORMAT static inline
#endif

namespace bnb {

BNB_FORMAT constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
BNB_FORMAT constexpr int64_t round_up(int64_t a, int64_t unit) { return ceil_div(a, unit) * unit; }
// The size of a part, when `total` is shared evenly among the fewest parts of at most `most`.
BNB_FORMAT constexpr int64_t even_share(int64_t total, int64_t most) { return ceil_div(total, ceil_div(total, most)); }
BNB_FORMAT constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
BNB_FORMAT constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

#ifdef __METAL_VERSION__
#define BNB_BITWISE BNB_FORMAT
BNB_BITWISE uint32_t bits_of(float value) { return as_type<uint32_t>(value); }
BNB_BITWISE float float_of(uint32_t bits) { return as_type<float>(bits); }
BNB_FORMAT float fabsf(float value) { return metal::fabs(value); }
BNB_FORMAT float fminf(float a, float b) { return metal::fmin(a, b); }
BNB_FORMAT float sqrtf(float value) { return metal::precise::sqrt(value); }
BNB_FORMAT float expf(float value) { return metal::precise::exp(value); }
BNB_FORMAT float logf(float value) { return metal::precise::log(value); }
BNB_FORMAT float powf(float base, float power) { return metal::precise::pow(base, power); }
#else
#define BNB_BITWISE BNB_FORMAT constexpr
BNB_BITWISE uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
BNB_BITWISE float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
#endif

BNB_BITWISE float not_a_number() { return float_of(0x7fc00000U); }

// Never fused with a sum that follows, so that backends agree. CPU and Metal code is built without contraction.
BNB_FORMAT float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// Orders like |value|, with NaN above infinity, so that a maximum keeps a NaN visible.
BNB_BITWISE uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7fffffffU; }

// Rounds to the nearest, with ties to even.
BNB_BITWISE uint16_t bfloat16_bits(float value) {
  const uint32_t bits = bits_of(value);
  return uint16_t(magnitude_bits(value) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// `x > just_below(cut)` is `x >= cut`, which lets one comparison serve every tie rule.
BNB_BITWISE float just_below(float value) {
  if (value == 0) return float_of(0x80000001U);
  return float_of(value > 0 ? bits_of(value) - 1 : bits_of(value) + 1);
}

}  // namespace bnb
