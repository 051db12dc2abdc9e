#include "cpu/level.h"
#include "cpu/product_int8.h"
#include "cpu/simd_neon.h"

namespace bnb::cpu {
namespace {

// A table of one register is looked up fastest, so each byte of the sixteen floats has its own.
template <int kWeightsPerStep>
struct FloatDot<Neon, kWeightsPerStep> : NeonNibbles {
  using Element = float;
  using Operand = float32x4x4_t;
  using Table = Neon::Table;
  static constexpr int kStep = kWeightsPerStep;

  static BNB_INLINE Table table(const float* values, float scale) { return {values, scale}; }
  static BNB_INLINE Operand even(const uint8_t* from, const Table& table) { return decode(even_codes(from), table); }
  static BNB_INLINE Operand odd(const uint8_t* from, const Table& table) { return decode(odd_codes(from), table); }
  static BNB_INLINE Operand load(const Element* from) { return vld1q_f32_x4(from); }
  static BNB_INLINE float32x4_t accumulate(float32x4_t sums, const Operand& a, const Operand& b) {
    BNB_UNROLL for (int i = 0; i < 4; ++i) sums = vfmaq_f32(sums, a.val[i], b.val[i]);
    return sums;
  }
  using Sides = const uint8_t*;  // as vectors they would take half of the registers
  static BNB_INLINE Sides sides(const uint8_t* from) { return from; }
  static BNB_INLINE Operand times(Operand weights, const float* scales, Sides sides) {
    BNB_UNROLL for (int64_t i = 0; i < 4; ++i) weights.val[i] =
        V::mul(weights.val[i], V::lookup<2>(scales, V::load_bytes(sides + 4 * i)));
    return weights;
  }

 private:
  static BNB_INLINE Operand decode(uint8x16_t codes, const Table& table) {
    const uint8x16x4_t bytes = vld4q_u8(reinterpret_cast<const uint8_t*>(table.values));
    const uint16x8x2_t low = words(bytes.val[0], bytes.val[1], codes);
    const uint16x8x2_t high = words(bytes.val[2], bytes.val[3], codes);
    Operand weights;
    BNB_UNROLL for (int i = 0; i < 4; ++i) {
      weights.val[i] =
          vmulq_n_f32(vreinterpretq_f32_u16(vzipq_u16(low.val[i / 2], high.val[i / 2]).val[i % 2]), table.scale);
    }
    return weights;
  }
};

struct WideningDot : NeonBytes {
  // An activation is never -128, so two products fit 16 bits.
  static BNB_INLINE Sums accumulate(Sums sums, int8x16_t w, int8x16_t x) {
    return vpadalq_s16(sums, vmlal_high_s8(vmull_s8(vget_low_s8(w), vget_low_s8(x)), w, x));
  }
};

}  // namespace

void product_int8_neon(Context& context, const ProductInt8& args) { product_int8<Neon, WideningDot>(context, args); }

constinit const Kernels neon_kernels = kernels_for<Neon>();

}  // namespace bnb::cpu
