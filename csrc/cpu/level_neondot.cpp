// NEON with the int8 dot product.
#include "cpu/kernels.h"
#include "cpu/product_int8.h"
#include "cpu/simd_neon.h"

namespace bnb::cpu {
namespace {

struct ByteDot : NeonBytes {
  static BNB_INLINE Sums accumulate(Sums sums, int8x16_t w, int8x16_t x) { return vdotq_s32(sums, w, x); }
};

}  // namespace

void product_int8_neondot(Context& context, const ProductInt8& args) { product_int8<Neon, ByteDot>(context, args); }

}  // namespace bnb::cpu
