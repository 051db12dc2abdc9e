#include "cpu/float_dot_avx2.h"
#include "cpu/level.h"
#include "cpu/product_int8.h"
#include "cpu/simd_avx2.h"

namespace bnb::cpu {
namespace {

struct Avx2ByteDot {
  using Sums = __m256i;
  static constexpr int kBytes = 32;
  static constexpr int kTileRows = 2;
  static constexpr int kWeightBias = 0;

  static BNB_INLINE __m256i weights(const int8_t* from) { return X86::load256(from); }
  static BNB_INLINE __m256i activations(const int8_t* from) { return X86::load256(from); }
  // The weight's sign moves to the activation, which is never -128. Pairs of products then cannot saturate.
  static BNB_INLINE Sums accumulate(Sums sums, __m256i w, __m256i x) {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
    return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
  static BNB_INLINE void store_sums(const Sums (&sums)[4], uint32_t* to) { X86::store_integer_sums(sums, to); }
};

}  // namespace

void product_int8_avx2(Context& context, const ProductInt8& args) { product_int8<Avx2, Avx2ByteDot>(context, args); }

constinit const Kernels avx2_kernels = kernels_for<Avx2>();

}  // namespace bnb::cpu
