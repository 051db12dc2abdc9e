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
  static BNB_INLINE Element element(const Element* from) { return *from; }
};

}  // namespace

void product_4bit_bf16(Context& context, const Product4& args) {
  FusedProduct<BFloat16Dot, BFloat16>(context, args).run(context);
}

}  // namespace bnb::cpu
