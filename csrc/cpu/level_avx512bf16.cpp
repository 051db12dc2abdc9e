// AVX-512 with the bf16 dot product, which does twice the work of an fp32 multiply-add.
#include "cpu/bf16_dot_avx512.h"
#include "cpu/product_4bit.h"

namespace bnb::cpu {

void product_4bit_bf16(Context& context, const Product4& args) {
  if (scale_covers_64(args)) return FusedProduct<BFloat16Dot, BFloat16>(context, args).run(context);
  FusedProduct<SeamedBFloat16Dot, BFloat16>(context, args).run(context);
}

}  // namespace bnb::cpu
