// Passing copies of a matrix, for kernels that need its rows aligned.
#pragma once

#include "cuda/device.h"

namespace bnb::cuda {

// Allocates the output. With several copies, each starts its rows `lead` bytes further in than the one before it.
Buffer padded_copy(Context& context, CopyRows args, int copies = 1, int lead = 0);

}  // namespace bnb::cuda
