// Decoding weights straight into tensor-core operands, from the checkpoint's own layout.
//
// The weight is the A operand, so that few activation rows cost only a narrow tile. A byte of 4-bit codes becomes a
// pair of 16-bit weights in three instructions: an address, a load from shared memory, and a product with the scale.
#pragma once

#include "cuda/operands.cuh"

namespace bnb::cuda {

struct alignas(16) DecodeTables {
  uint32_t pairs[256][32];  // each byte's two values, once for every lane, so that no banks conflict
  float nested_map[256];

  template <int kThreads, class T>
  __device__ __forceinline__ void fill_pairs(const Operands<T>& operands) {
    static_assert(kThreads % 128 == 0);
    const auto* bits = reinterpret_cast<const uint16_t*>(operands.values);
    const uint32_t second = uint32_t{bits[threadIdx.x / 8 % 16]} << 16;
    const int group = warp_index() / 4;
#pragma unroll
    for (int base = 0; base < 16; base += kThreads / 128) {
      if (16 % (kThreads / 128) != 0 && base + group >= 16) break;
      const uint32_t pair = bits[base + group] | second;
      reinterpret_cast<uint4*>(pairs)[base * 128 + threadIdx.x] = make_uint4(pair, pair, pair, pair);
    }
  }
};

// The map of nested scales, on its way to the tables.
template <class F>
class PendingMap {
 public:
  __device__ __forceinline__ explicit PendingMap(const ScaleView& scales) {
    if (!F::kNested || threadIdx.x >= 128) return;
    asm volatile("ld.global.f32 %0, [%2];\n ld.global.f32 %1, [%2 + 512];"
                 : "=f"(low_), "=f"(high_)
                 : "l"(scales.nested_map + threadIdx.x));
  }

  __device__ __forceinline__ void store(DecodeTables& tables) const {
    if (!F::kNested || threadIdx.x >= 128) return;
    tables.nested_map[threadIdx.x] = low_;
    tables.nested_map[threadIdx.x + 128] = high_;
  }

 private:
  float low_;
  float high_;
};

template <class T>
class PairDecoder {
 public:
  __device__ explicit PairDecoder(const DecodeTables& tables)
      : column_(shared_address(&tables.pairs[0][threadIdx.x % 32])) {}

  // A dot product with this picks one byte of a word and multiplies it by the table's pitch.
  static __device__ __forceinline__ uint32_t selector(int byte) { return 128U << 8 * byte; }

  __device__ __forceinline__ uint32_t operator()(uint32_t word, uint32_t selector, Pair<T> scale) const {
    uint32_t pair;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(pair) : "r"(__dp4a(word, selector, column_)));
    return as_bits(__hmul2(as_pair<T>(pair), scale));
  }

 private:
  uint32_t column_;
};

// The same for a pair of int8 codes, which need no table: as low mantissa bits they are exact floats.
template <class T>
struct Int8PairDecoder {
  // fp16 has too little range for a step, so its codes come out 128 times smaller.
  static constexpr float kScalePerAbsmax = (std::is_same_v<T, half> ? 128.0F : 1.0F) / 127;

  __device__ explicit Int8PairDecoder(const DecodeTables& /*tables*/) {}

  static __device__ __forceinline__ uint32_t selector(int pair) { return pair % 2 == 0 ? 0x1100 : 0x3322; }

  __device__ __forceinline__ uint32_t operator()(uint32_t word, uint32_t selector, Pair<T> scale) const {
    constexpr bool kHalf = std::is_same_v<T, half>;
    const uint32_t codes = __byte_perm(word, 0, selector);
    // In fp16, 9 + code / 128, less 9. In bf16, 128 + the low seven bits, less 128 or 256.
    const uint32_t sum = kHalf ? (codes & 0x00ff00ff) ^ 0x48804880 : (codes & 0x007f007f) | 0x43004300;
    const uint32_t surplus = kHalf ? 0x48804880 : (codes & 0x00800080) | 0x43004300;
    return as_bits(__hmul2(__hsub2(as_pair<T>(sum), as_pair<T>(surplus)), scale));
  }
};

// A scale on its way from memory. It is loaded a step ahead of its use.
template <class F>
struct PendingScale {
  uint32_t stored;
  float nested_absmax;

  __device__ __forceinline__ void load(const ScaleView& scales, uint32_t block) {
    if constexpr (F::kNested) {
      asm volatile("ld.global.L2::128B.u8 %0, [%1];"
                   : "=r"(stored)
                   : "l"(static_cast<const uint8_t*>(scales.absmax) + block));
      asm volatile("ld.global.f32 %0, [%1];"
                   : "=f"(nested_absmax)
                   : "l"(scales.nested_absmax + (block >> kNestedShift4bit)));
    } else {
      asm volatile("ld.global.L2::128B.u32 %0, [%1];"
                   : "=r"(stored)
                   : "l"(static_cast<const float*>(scales.absmax) + block));
    }
  }

  __device__ __forceinline__ float value(const DecodeTables& tables, float offset) const {
    if (F::kBits == 8) return float_of(stored) * Int8PairDecoder<typename F::Element>::kScalePerAbsmax;
    return F::kNested ? nested_scale(tables.nested_map[stored], nested_absmax, offset) : float_of(stored);
  }
};

template <class F>
__device__ __forceinline__ float offset_of(const ScaleView& scales) {
  return F::kNested ? *scales.offset : 0.0F;
}

// The scales of one step of two rows. Each lane of a quad holds those of 64 weights, and lends them to the
// rest.
template <class F>
struct StepScales {
  uint32_t halves[F::kHalved ? 2 : 1];  // each a pair, of the two rows

  __device__ __forceinline__ uint32_t of_half(int quarter, int half) const {
    return __shfl_sync(kAllLanes, halves[F::kHalved ? half : 0], quarter, 4);
  }

  // Of the step's `group`th 32 weights, where lanes ask for different groups.
  __device__ __forceinline__ uint32_t of_group(int group) const {
    const uint32_t first = of_half(group / 2, 0);
    const uint32_t second = F::kHalved ? of_half(group / 2, 1) : first;
    return group % 2 == 0 ? first : second;
  }
};

template <class F>
struct PendingStepScales {
  using T = typename F::Element;
  static constexpr int kHalves = F::kHalved ? 2 : 1;
  PendingScale<F> scales[kHalves][2];

  // Past the end of a row its last scale repeats.
  __device__ __forceinline__ void load(const Operands<T>& operands, const uint32_t (&rows)[2], int step) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const uint32_t group = step * (kStep / 32) + threadIdx.x % 4 * 2 + half;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scales[half][row].load(operands.scales, flat_group<F>(operands, rows[row], group) >> operands.group_shift);
      }
    }
  }

  __device__ __forceinline__ StepScales<F> value(const DecodeTables& tables, float offset) const {
    StepScales<F> result;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      result.halves[half] = round_pair<T>(scales[half][0].value(tables, offset), scales[half][1].value(tables, offset));
    }
    return result;
  }
};

// One row's scale, in both halves. The multiplier does this for free.
template <class P>
__device__ __forceinline__ P of_row(P scales, int row) {
  return row == 0 ? P(scales.x, scales.x) : P(scales.y, scales.y);
}

}  // namespace bnb::cuda
