// Wide loads and stores, and pairs of 16-bit floats in one register.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "format/portable.h"

namespace bnb::cuda {

constexpr unsigned kAllLanes = 0xffffffffU;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T items[kCount];
  __device__ __forceinline__ T& operator[](int i) { return items[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return items[i]; }
};

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>;

template <class T>
__device__ __forceinline__ Pair<T> as_pair(uint32_t bits) {
  return reinterpret_cast<const Pair<T>&>(bits);
}

template <class P>
__device__ __forceinline__ uint32_t as_bits(P pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    return as_bits(__floats2half2_rn(low, high));
  } else {
    return as_bits(__floats2bfloat162_rn(low, high));
  }
}

// Element `i` of those that the words hold.
template <class T, int kWords>
__device__ __forceinline__ float float_at(const Vector<uint32_t, kWords>& words, int i) {
  if constexpr (std::is_same_v<T, nv_bfloat16>)
    return float_of(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000U);
  else
    return float(reinterpret_cast<const T*>(words.items)[i]);
}

// The larger magnitude_bits, in one instruction where there is one that keeps a NaN.
__device__ __forceinline__ uint32_t max_magnitude(uint32_t so_far, float value) {
#if __CUDA_ARCH__ >= 800
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(float_of(so_far)), "f"(fabsf(value)));
  return bits_of(larger);
#else
  return max(so_far, magnitude_bits(value));
#endif
}

// `from` and `to` are aligned to the whole vector, or to 16 bytes.
template <int kCount, class T>
__device__ __forceinline__ Vector<float, kCount> load_floats(const T* from) {
  const auto raw = *reinterpret_cast<const Vector<uint32_t, kCount * sizeof(T) / 4>*>(from);
  Vector<float, kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = float_at<T>(raw, i);
  return values;
}

template <int kCount, class T>
__device__ __forceinline__ void store_floats(T* to, const Vector<float, kCount>& values) {
  if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<Vector<float, kCount>*>(to) = values;
  } else {
    Vector<uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) pairs[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Vector<uint32_t, kCount / 2>*>(to) = pairs;
  }
}

// The first `inside` of kCount elements, at any alignment, with zeros after them. These stay out of line, to keep
// the usual path short.
template <int kCount, class T>
__device__ __noinline__ Vector<uint32_t, kCount * sizeof(T) / 4> load_ragged(const T* from, int inside) {
  Vector<uint32_t, kCount * sizeof(T) / 4> words{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < inside) memcpy(reinterpret_cast<T*>(words.items) + i, from + i, sizeof(T));
  }
  return words;
}

template <int kCount, class T>
__device__ __noinline__ void store_ragged(T* to, Vector<uint32_t, kCount * sizeof(T) / 4> words, int inside) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < inside) memcpy(to + i, reinterpret_cast<const T*>(words.items) + i, sizeof(T));
  }
}

// For bytes that are read once: they stay out of L1, and their whole line comes to L2.
__device__ __forceinline__ Vector<uint32_t, 4> load_once(const void* from) {
  Vector<uint32_t, 4> words;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
  return words;
}

// The shuffle shows the compiler that a whole warp agrees, so branches on this need no reconvergence.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) value = max(value, __shfl_xor_sync(kAllLanes, value, lanes));
  return value;
#endif
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(kAllLanes, value, lanes);
  return value;
}

// The sum over this lane and those before it.
__device__ __forceinline__ int warp_running_sum(int value) {
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    const int before = __shfl_up_sync(kAllLanes, value, lanes);
    if (threadIdx.x % 32 >= lanes) value += before;
  }
  return value;
}

// The low bytes of four words.
__device__ __forceinline__ uint32_t low_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

}  // namespace bnb::cuda
