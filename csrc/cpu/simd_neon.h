// The vector interface of simd_scalar.h for NEON.
#pragma once

#include <arm_neon.h>

#include "cpu/common.h"

namespace bnb::cpu {
namespace {

struct Neon {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 32;
  using Floats = float32x4_t;
  using Ints = uint32x4_t;

  static BNB_INLINE Floats splat(float value) { return vdupq_n_f32(value); }
  static BNB_INLINE Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
  static BNB_INLINE Floats mul(Floats a, Floats b) { return vmulq_f32(a, b); }
  static BNB_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static BNB_INLINE void add_sums(const Floats (&v)[4], float* totals) {
    store(totals, add(load(totals), vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3]))));
  }

  static BNB_INLINE Floats load(const float* from) { return vld1q_f32(from); }
  static BNB_INLINE Floats load(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }
  static BNB_INLINE Floats load(const BFloat16* from) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16));
  }
  static BNB_INLINE void store(float* to, Floats value) { vst1q_f32(to, value); }
  static BNB_INLINE void store(Half* to, Floats value) {
    vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value)));
  }
  static BNB_INLINE void store(BFloat16* to, Floats value) {
    const Ints bits = vreinterpretq_u32_f32(value);
    const Ints bias = vaddq_u32(vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1)), vdupq_n_u32(0x7fff));
    vst1_u16(&to->bits, vorn_u16(vaddhn_u32(bits, bias), vmovn_u32(vceqq_f32(value, value))));
  }

  static BNB_INLINE Ints zeros() { return vdupq_n_u32(0); }
  static BNB_INLINE Ints load_bytes(const uint8_t* from) { return vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(from)))); }
  static BNB_INLINE void store_bytes(uint8_t* to, Ints value) {
    const uint16x4_t words = vmovn_u32(value);
    const uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(words, words))), 0);
    memcpy(to, &bytes, sizeof(bytes));
  }
  static BNB_INLINE Ints high_nibbles(Ints bytes) { return vshrq_n_u32(bytes, 4); }

  static BNB_INLINE Ints max_magnitude(Ints so_far, Floats value) {
    return vmaxq_u32(so_far, vreinterpretq_u32_f32(vabsq_f32(value)));
  }
  static BNB_INLINE float largest(Ints magnitudes) { return float_of(vmaxvq_u32(magnitudes)); }
  static BNB_INLINE Ints descend(Ints path, Floats value, Floats cut) {
    return vsubq_u32(vaddq_u32(path, path), vcgtq_f32(value, cut));
  }

  template <int kSize>
  static BNB_INLINE Floats lookup(const float* table, Ints index) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(table);
    if constexpr (kSize <= 4) {
      return vreinterpretq_f32_u8(vqtbl1q_u8(vld1q_u8(bytes), bytes_of_entry(index)));
    } else if constexpr (kSize <= 16) {
      return vreinterpretq_f32_u8(vqtbl4q_u8(vld1q_u8_x4(bytes), bytes_of_entry(index)));
    } else {
      const float entries[] = {table[vgetq_lane_u32(index, 0)], table[vgetq_lane_u32(index, 1)],
                               table[vgetq_lane_u32(index, 2)], table[vgetq_lane_u32(index, 3)]};
      return load(entries);
    }
  }

  static BNB_INLINE Floats map_bytes(const float* map, const uint8_t* codes) {
    const float entries[] = {map[codes[0]], map[codes[1]], map[codes[2]], map[codes[3]]};
    return load(entries);
  }

  struct Table {
    const float* values;
    float scale;
  };
  static BNB_INLINE Table scaled(const float* values, float scale) { return {values, scale}; }
  static BNB_INLINE Floats pick(const Table& table, Ints index) {
    return vmulq_n_f32(lookup<16>(table.values, vandq_u32(index, vdupq_n_u32(15))), table.scale);
  }

  template <class T>
  static BNB_INLINE void decode(const uint8_t* from, const Table& table, T* to) {
    const uint8x8_t bytes = four_bytes(from);
    const uint16x8_t codes = vmovl_u8(vzip1_u8(vshr_n_u8(bytes, 4), bytes));
    store(to, pick(table, vmovl_u16(vget_low_u16(codes))));
    store(to + 4, pick(table, vmovl_high_u16(codes)));
  }

  static BNB_INLINE void pack32(const uint8_t* ranks, const uint8_t* code_of_rank, uint8_t* to) {
    const uint8x16x2_t pairs = vld2q_u8(ranks);
    const uint8x16_t codes = vld1q_u8(code_of_rank);
    vst1q_u8(to, vsliq_n_u8(vqtbl1q_u8(codes, pairs.val[1]), vqtbl1q_u8(codes, pairs.val[0]), 4));
  }

  static BNB_INLINE void prefetch(const void* buffer, int64_t offset) {
    __builtin_prefetch(reinterpret_cast<const char*>(reinterpret_cast<intptr_t>(buffer) + offset));
  }

 private:
  static BNB_INLINE uint8x8_t four_bytes(const uint8_t* from) {
    uint32_t word = 0;
    memcpy(&word, from, sizeof(word));
    return vcreate_u8(word);
  }
  static BNB_INLINE uint8x16_t bytes_of_entry(Ints index) {
    return vreinterpretq_u8_u32(vmlaq_n_u32(vdupq_n_u32(0x03020100), index, 0x04040404));
  }
};

// The 4-bit products decode 16 codes at once. Their operands span several registers, so their tiles are smaller.
struct NeonNibbles {
  struct V : Neon {
    static constexpr int kRegisters = 16;
  };
  using Codebook = const float*;
  static constexpr int kWidth = 16;

  static BNB_INLINE uint8x16_t even_codes(const uint8_t* from) { return vshrq_n_u8(vld1q_u8(from), 4); }
  static BNB_INLINE uint8x16_t odd_codes(const uint8_t* from) { return vandq_u8(vld1q_u8(from), vdupq_n_u8(15)); }

  static BNB_INLINE uint16x8x2_t zipped(uint8x16_t low_bytes, uint8x16_t high_bytes) {
    const uint8x16x2_t bytes = vzipq_u8(low_bytes, high_bytes);
    return {vreinterpretq_u16_u8(bytes.val[0]), vreinterpretq_u16_u8(bytes.val[1])};
  }
  // Looks up 16 words, whose two bytes are in a table each.
  static BNB_INLINE uint16x8x2_t words(uint8x16_t low_bytes, uint8x16_t high_bytes, uint8x16_t codes) {
    return zipped(vqtbl1q_u8(low_bytes, codes), vqtbl1q_u8(high_bytes, codes));
  }
};

// All of an int8 Dot but its `accumulate`.
struct NeonBytes {
  using Sums = int32x4_t;
  static constexpr int kBytes = 16;
  static constexpr int kTileRows = 4;
  static constexpr int kWeightBias = 0;

  static BNB_INLINE int8x16_t weights(const int8_t* from) { return vld1q_s8(from); }
  static BNB_INLINE int8x16_t activations(const int8_t* from) { return vld1q_s8(from); }
  static BNB_INLINE void store_sums(const Sums (&v)[4], uint32_t* to) {
    vst1q_u32(to, vreinterpretq_u32_s32(vpaddq_s32(vpaddq_s32(v[0], v[1]), vpaddq_s32(v[2], v[3]))));
  }
};

}  // namespace
}  // namespace bnb::cpu
