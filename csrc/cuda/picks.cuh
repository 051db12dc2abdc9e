#pragma once

#undef NDEBUG
#include <assert.h>

#include "backend.h"

namespace bnb::cuda {

// As for nn.Embedding, a bad index is reported later, so that the host need not wait for it.
__device__ __forceinline__ int64_t picked_row(const Picks& picks, int64_t row) {
  if (picks.rows.data == nullptr) return row;
  const int64_t index = static_cast<const int64_t*>(picks.rows.data)[row];
  assert(index >= 0 && index < picks.limit && "an index is outside the embedding");
  return index;
}

}  // namespace bnb::cuda
