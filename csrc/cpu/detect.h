// What this processor and its operating system can run.
#pragma once

namespace bnb::cpu {

// The best level, by its position in the backend's list.
#if defined(BNB_X86) || defined(BNB_ARM)
int detect_level();
#else
inline int detect_level() { return 0; }
#endif

bool is_intel();  // on x86 only

}  // namespace bnb::cpu
