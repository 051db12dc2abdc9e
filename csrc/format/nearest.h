// Finding the nearest entry of an ascending table.
#pragma once

#include "format/portable.h"

namespace bnb {

// The cut between entries `i` and `i + 1` of an 8-bit map. A tie goes to the even index.
BNB_FORMAT float map_cut(const BNB_DEVICE float* map, int i) {
  const float midpoint = (map[i] + map[i + 1]) * 0.5F;
  return (i & 1) != 0 ? just_below(midpoint) : midpoint;
}

// The number of cuts below the value.
BNB_FORMAT int code_in_map(const BNB_DEVICE float* map, float value) {
  int code = 0;
  for (int stride = 128; stride > 0; stride /= 2) code += value > map_cut(map, code + stride - 1) ? stride : 0;
  return code;
}

// A binary search reads its cuts level by level: level d is nodes 2^d to 2^(d+1) - 1.
// Returns which of the 2^depth - 1 ascending cuts belongs at `node`.
BNB_FORMAT int cut_at_node(int node, int depth) {
  int level = 0;
  while ((node >> (level + 1)) != 0) ++level;
  return ((2 * (node - (1 << level)) + 1) << (depth - 1 - level)) - 1;
}

}  // namespace bnb
