// What the shaders get besides their buffers. A task is the work of one SIMD group.
#pragma once

#include "format/codebook4.h"
#include "format/optimizer.h"

namespace bnb {

BNB_CONSTANT int kSimdLanes = 32;
BNB_CONSTANT int kRun = 8;                   // consecutive elements of a lane
BNB_CONSTANT int kSpan = kSimdLanes * kRun;  // and of a SIMD group
BNB_CONSTANT int kTile = 4;                  // activation rows, and weight rows, of a product's task
BNB_CONSTANT int kColumnsOfTask = 32;        // of a transposed product

struct ScaleArguments {
  int32_t block_shift;
  int32_t nested_shift;
  bool nested;
};

struct QuantizeArguments {
  int64_t count;
  int32_t block_shift;
  bool has_offset;
  bool exact_zeros;
  bool search;
};

struct WindowArguments {
  int64_t first;
  int64_t columns;
  int64_t pitch;
  int64_t output_pitch;
};

struct ProductArguments {
  int64_t m;
  int64_t n;
  int64_t k;
  int64_t experts;  // 0 if there are no routes
  int64_t fan;
  int32_t tile_rows;
  bool has_bias;
};

struct RowArguments {
  int64_t rows;
  int64_t columns;
  float threshold;
};

struct SumArguments {
  int64_t columns;
  bool has_bias;
};

struct StepArguments {
  Settings settings;
  Rule rule;
  int64_t count;
  int64_t number;  // or 0, if the tensor has a count of steps
  uint32_t stream;
  bool quantized;
  bool has_lr;
  bool rounds_at_random;
};

}  // namespace bnb
