// NEON with the bf16 dot product.
#include "cpu/product_4bit.h"
#include "cpu/simd_neon.h"

namespace bnb::cpu {
namespace {

struct BFloat16Dot : NeonNibbles {
  using Element = BFloat16;
  using Operand = uint16x8x2_t;
  using Table = uint8x16x2_t;  // the low bytes, and the high
  static constexpr int kStep = 64;

  static BNB_INLINE Table table(const float* values, float scale) {
    const auto eight = [scale](const float* from) {
      const bfloat16x8_t low = vcvtq_low_bf16_f32(vmulq_n_f32(V::load(from), scale));
      return vreinterpretq_u8_bf16(vcvtq_high_bf16_f32(low, vmulq_n_f32(V::load(from + 4), scale)));
    };
    return vuzpq_u8(eight(values), eight(values + 8));
  }
  static BNB_INLINE Operand even(const uint8_t* from, const Table& table) {
    return words(table.val[0], table.val[1], even_codes(from));
  }
  static BNB_INLINE Operand odd(const uint8_t* from, const Table& table) {
    return words(table.val[0], table.val[1], odd_codes(from));
  }
  static BNB_INLINE Operand load(const Element* from) { return vld1q_u16_x2(&from->bits); }
  static BNB_INLINE float32x4_t accumulate(float32x4_t sums, const Operand& a, const Operand& b) {
    BNB_UNROLL for (int i = 0; i < 2; ++i) {
      sums = vbfdotq_f32(sums, vreinterpretq_bf16_u16(a.val[i]), vreinterpretq_bf16_u16(b.val[i]));
    }
    return sums;
  }
};

struct SeamedBFloat16Dot : BFloat16Dot {
  struct Table {
    uint8x16x2_t low_bytes;  // times each scale
    uint8x16x2_t high_bytes;
  };
  using Sides = uint8x16_t;
  static constexpr uint8_t kPastSeam = 16;

  static BNB_INLINE Sides sides(const uint8_t* from) { return vld1q_u8(from); }
  static BNB_INLINE Table table(const float* values, const float* scales) {
    const uint8x16x2_t before = BFloat16Dot::table(values, scales[0]);
    const uint8x16x2_t after = BFloat16Dot::table(values, scales[1]);
    return {{before.val[0], after.val[0]}, {before.val[1], after.val[1]}};
  }
  static BNB_INLINE Operand even(const uint8_t* from, const Table& table, Sides sides) {
    return pick(table, vorrq_u8(even_codes(from), sides));
  }
  static BNB_INLINE Operand odd(const uint8_t* from, const Table& table, Sides sides) {
    return pick(table, vorrq_u8(odd_codes(from), sides));
  }

 private:
  static BNB_INLINE Operand pick(const Table& table, uint8x16_t entries) {
    return zipped(vqtbl2q_u8(table.low_bytes, entries), vqtbl2q_u8(table.high_bytes, entries));
  }
};

}  // namespace

void product_4bit_bf16(Context& context, const Product4& args) {
  if (scale_covers_64(args)) return FusedProduct<BFloat16Dot, BFloat16>(context, args).run(context);
  FusedProduct<SeamedBFloat16Dot, BFloat16>(context, args).run(context);
}

}  // namespace bnb::cpu
