#include "cpu/detect.h"

#include <cstdint>

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace bnb::cpu {
namespace {

struct Leaf {
  uint32_t eax, ebx, ecx, edx;
};

#ifdef _MSC_VER
Leaf cpuid(int leaf, int subleaf) {
  int registers[4];
  __cpuidex(registers, leaf, subleaf);
  return __builtin_bit_cast(Leaf, registers);
}
uint32_t saved_register_sets() { return static_cast<uint32_t>(_xgetbv(0)); }
#else
Leaf cpuid(int leaf, int subleaf) {
  Leaf result{};
  __cpuid_count(leaf, subleaf, result.eax, result.ebx, result.ecx, result.edx);
  return result;
}
uint32_t saved_register_sets() {
  uint32_t sets = 0;
  __asm__ volatile("xgetbv" : "=a"(sets) : "c"(0) : "edx");
  return sets;
}
#endif

// Linux saves the tiles only for a process that has asked, as torch's own kernels do too.
bool may_use_tiles() {
#ifdef __linux__
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return true;
#endif
}

#ifdef BNB_MODEL_TILES
constexpr bool kModelsTiles = true;
#else
constexpr bool kModelsTiles = false;
#endif

bool has(uint32_t word, uint32_t bits) { return (word & bits) == bits; }

}  // namespace

bool is_intel() { return cpuid(0, 0).ebx == 0x756e6547; }  // "Genu"

int detect_level() {
  enum : int { kScalar, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx };
  constexpr uint32_t fma_osxsave_avx_f16c = 1U << 12 | 1U << 27 | 1U << 28 | 1U << 29;
  constexpr uint32_t avx2 = 1U << 5;
  constexpr uint32_t avx512_f_dq_bw_vl = 1U << 16 | 1U << 17 | 1U << 30 | 1U << 31;
  constexpr uint32_t avx512_vnni = 1U << 11;
  constexpr uint32_t avx512_bf16 = 1U << 5;
  constexpr uint32_t amx_bf16_tile_int8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr uint32_t tile_state = 3U << 17;
  constexpr uint32_t ymm_state = 0x06;
  constexpr uint32_t zmm_state = 0xe6;

  if (cpuid(0, 0).eax < 7 || !has(cpuid(1, 0).ecx, fma_osxsave_avx_f16c)) return kScalar;
  const Leaf extended = cpuid(7, 0);
  const uint32_t saved = saved_register_sets();
  if (!has(saved, ymm_state) || !has(extended.ebx, avx2)) return kScalar;
  if (!has(saved, zmm_state) || !has(extended.ebx, avx512_f_dq_bw_vl)) return kAvx2;
  if (!has(extended.ecx, avx512_vnni)) return kAvx512;
  if (extended.eax < 1 || !has(cpuid(7, 1).eax, avx512_bf16)) return kAvx512Vnni;
  if (kModelsTiles) return kAmx;
  return has(extended.edx, amx_bf16_tile_int8) && has(saved, tile_state) && may_use_tiles() ? kAmx : kAvx512Bf16;
}

}  // namespace bnb::cpu
