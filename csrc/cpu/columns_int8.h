// A matrix to int8 codes with one scale a column. A task takes a piece of the columns in a group of rows.
#pragma once

#include "cpu/simd_scalar.h"

namespace bnb::cpu {
namespace {

constexpr int64_t kColumnPiece = 4096;  // shorter runs defeat the prefetcher

struct Patch {
  int64_t group;
  int64_t first_row;
  int64_t end_row;
  int64_t first;  // column
  int64_t count;
};

template <class V, class T>
void find_largest(const QuantizeInt8& args, const Patch& patch, uint32_t* __restrict largest) {
  const float limit = outlier_limit(args.threshold);
  const int64_t count = patch.count;
  float values[kColumnPiece];
  memset(largest, 0, count * sizeof(uint32_t));
  for (int64_t row = patch.first_row; row < patch.end_row; ++row) {
    load_floats<V>(static_cast<const T*>(args.input.data) + row * args.columns + patch.first, count, values);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t bits = magnitude_bits(unless_outlier(values[i], limit));
      largest[i] = bits > largest[i] ? bits : largest[i];
    }
  }
}

template <class V, class T>
void encode_patch(const QuantizeInt8& args, const Patch& patch, const uint32_t* of_groups, int64_t groups) {
  const float limit = outlier_limit(args.threshold);
  const int64_t count = patch.count;
  float multipliers[kColumnPiece];
  float values[kColumnPiece];
  for (int64_t i = 0; i < count; ++i) {
    uint32_t largest = 0;
    for (int64_t group = 0; group < groups; ++group)
      largest = uint32_t(greater(largest, of_groups[group * args.columns + patch.first + i]));
    if (patch.group == 0) static_cast<float*>(args.absmax.data)[patch.first + i] = float_of(largest);
    multipliers[i] = int8_multiplier(float_of(largest));
  }
  for (int64_t row = patch.first_row; row < patch.end_row; ++row) {
    const int64_t first = row * args.columns + patch.first;
    uint8_t* codes = static_cast<uint8_t*>(args.codes.data) + first;
    load_floats<V>(static_cast<const T*>(args.input.data) + first, count, values);
    for (int64_t i = 0; i < count; ++i)
      codes[i] = uint8_t(int8_code_bits(unless_outlier(values[i], limit), multipliers[i]));
  }
}

template <class V>
void quantize_columns(Context& context, const QuantizeInt8& args) {
  const int64_t pieces = ceil_div(args.columns, kColumnPiece);
  const int64_t height = greater(ceil_div(args.rows, context.threads), 64);
  const int64_t groups = ceil_div(args.rows, height);
  const auto for_each_patch = [&](const auto& body) {
    const int64_t grain = kElementsPerTask / (lesser(height, args.rows) * lesser(kColumnPiece, args.columns));
    parallel_for(context, groups * pieces, grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t group = i / pieces;
        const int64_t first = i % pieces * kColumnPiece;
        body(Patch{group, group * height, lesser((group + 1) * height, args.rows), first,
                   lesser(kColumnPiece, args.columns - first)});
      }
    });
  };
  auto* of_groups = allocate<uint32_t>(context, groups * args.columns);
  with_dtype(args.dtype, [&]<class T>(T) {
    for_each_patch([&](const Patch& patch) {
      find_largest<V, T>(args, patch, of_groups + patch.group * args.columns + patch.first);
    });
    for_each_patch([&](const Patch& patch) { encode_patch<V, T>(args, patch, of_groups, groups); });
  });
}

}  // namespace
}  // namespace bnb::cpu
