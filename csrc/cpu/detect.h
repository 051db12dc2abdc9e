// What this processor and its operating system can run.
#pragma once

namespace bnb::cpu {

enum Level : int { kScalar, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16 };

Level detect_level();

}  // namespace bnb::cpu
