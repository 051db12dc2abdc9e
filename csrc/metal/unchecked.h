#pragma once

#include "backend.h"

namespace bnb::metal {

// The entries as they are, before self_check.cpp has tested them on this GPU.
extern const Backend kUnchecked;

}  // namespace bnb::metal
