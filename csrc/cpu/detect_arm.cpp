#include "cpu/detect.h"

#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace bnb::cpu {

int detect_level() {
  enum : int { kScalar, kNeon, kNeonDot, kNeonBf16 };
#ifdef __APPLE__
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof(value);
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  const bool dot = has("hw.optional.arm.FEAT_DotProd");
  const bool bf16 = has("hw.optional.arm.FEAT_BF16");
#else
  // By number, since older C libraries lack the names.
  const bool dot = (getauxval(AT_HWCAP) >> 20 & 1) != 0;
  const bool bf16 = (getauxval(AT_HWCAP2) >> 14 & 1) != 0;
#endif
  return !dot ? kNeon : bf16 ? kNeonBf16 : kNeonDot;
}

}  // namespace bnb::cpu
