// Passing copies of a matrix, for kernels that need its rows aligned.
#pragma once

#include "cuda/device.h"

namespace bnb::cuda {

// Allocates the output. With several copies, each starts its rows `lead` bytes further in than the one before it.
Buffer padded_copy(Context& context, CopyRows args, int copies = 1, int lead = 0);

// To whole units of 8 rows and of 16 bytes.
inline Buffer padded_codes(Context& context, const Buffer& codes, int64_t rows, int64_t columns) {
  return padded_copy(context, {codes, rows, columns, {}, round_up(rows, 8), round_up(columns, 16)});
}

}  // namespace bnb::cuda
