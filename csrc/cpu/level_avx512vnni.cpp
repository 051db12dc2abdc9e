// AVX-512 with the int8 dot product.
#include "cpu/kernels.h"
#include "cpu/product_int8.h"
#include "cpu/simd_avx512.h"

namespace bnb::cpu {
namespace {

struct VnniDot {
  using Sums = __m512i;
  static constexpr int kBytes = 64;
  static constexpr int kTileRows = 6;
  static constexpr int kWeightBias = 128;  // the instruction wants one side unsigned

  static BNB_INLINE __m512i weights(const int8_t* from) {
    return _mm512_xor_si512(activations(from), _mm512_set1_epi8(-128));
  }
  static BNB_INLINE __m512i activations(const int8_t* from) { return _mm512_loadu_si512(from); }
  static BNB_INLINE Sums accumulate(Sums sums, __m512i w, __m512i x) {
#if defined(__GNUC__) && !defined(__clang__)
    // GCC copies the sums to and from another register around the intrinsic, and then spills them.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
    return sums;
#else
    return _mm512_dpbusd_epi32(sums, w, x);
#endif
  }
  static BNB_INLINE void store_sums(const Sums (&sums)[4], uint32_t* to) {
    const auto fold = [](Sums wide) {
      return _mm256_add_epi32(_mm512_castsi512_si256(wide), _mm512_extracti64x4_epi64(wide, 1));
    };
    X86::store_integer_sums({fold(sums[0]), fold(sums[1]), fold(sums[2]), fold(sums[3])}, to);
  }
};

}  // namespace

void product_int8_vnni(Context& context, const ProductInt8& args) { product_int8<Avx512, VnniDot>(context, args); }

}  // namespace bnb::cpu
