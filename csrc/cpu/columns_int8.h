// What int8 needs of a matrix's columns: which have outliers, and codes with one scale a column.
#pragma once

#include "cpu/lanes.h"

namespace bnb::cpu {
namespace {

constexpr int64_t kColumnPiece = 4096;  // shorter runs defeat the prefetcher

// A piece of the columns in a group of rows.
struct Patch {
  int64_t group;
  int64_t first_row;
  int64_t end_row;
  int64_t first;  // column
  int64_t count;
};

BNB_INLINE int64_t patch_height(const Context& context, const QuantizeInt8& args) {
  return greater(ceil_div(args.rows, context.threads), 64);
}

template <class Body>
void for_each_patch(Context& context, const QuantizeInt8& args, const Body& body) {
  const int64_t pieces = ceil_div(args.columns, kColumnPiece);
  const int64_t height = patch_height(context, args);
  const int64_t grain = kElementsPerTask / (lesser(height, args.rows) * lesser(kColumnPiece, args.columns));
  parallel_for(context, ceil_div(args.rows, height) * pieces, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t group = i / pieces;
      const int64_t first = i % pieces * kColumnPiece;
      body(Patch{group, group * height, lesser((group + 1) * height, args.rows), first,
                 lesser(kColumnPiece, args.columns - first)});
    }
  });
}

template <class V, class T, class Measure>
void find_largest(const QuantizeInt8& args, const Patch& patch, Measure measure, uint32_t* largest) {
  // An overlapping last vector gets a place of its own, since a load across two recent stores would stall.
  uint32_t so_far[kColumnPiece];
  const auto place = [&](int64_t first, int lanes) { return so_far + ((first + lanes - 1) & -lanes); };
  memset(so_far, 0, round_up(patch.count, V::kLanes) * sizeof(so_far[0]));
  for (int64_t row = patch.first_row; row < patch.end_row; ++row) {
    const T* input = static_cast<const T*>(args.input.data) + row * args.columns + patch.first;
    for_each_vector<V>(patch.count, [=]<class W>(W, int64_t first) {
      const FloatLanes<W> values(input + first);
      uint32_t* own = place(first, W::kLanes);
      BNB_KEEP_LOOP for (int i = 0; i < W::kLanes; ++i) {
        const uint32_t measured = measure(values.at[i]);
        own[i] = measured > own[i] ? measured : own[i];
      }
    });
  }
  for_each_vector<V>(patch.count, [&]<class W>(W, int64_t first) {
    memcpy(largest + first, place(first, W::kLanes), W::kLanes * sizeof(so_far[0]));
  });
}

// The largest `measure(value)` of each column.
template <class V, class T, class Measure>
const uint32_t* column_maxima(Context& context, const QuantizeInt8& args, const Measure& measure) {
  const int64_t groups = ceil_div(args.rows, patch_height(context, args));
  const int64_t columns = args.columns;
  auto* largest = allocate<uint32_t>(context, groups * columns);
  for_each_patch(context, args, [&](const Patch& patch) {
    find_largest<V, T>(args, patch, measure, largest + patch.group * columns + patch.first);
  });
  for (const uint32_t* other = largest + columns; other < largest + groups * columns; other += columns) {
    for (int64_t i = 0; i < columns; ++i) largest[i] = other[i] > largest[i] ? other[i] : largest[i];
  }
  return largest;
}

template <class V, class T>
void find_outlier_columns(Context& context, const QuantizeInt8& args) {
  auto* flags = static_cast<uint8_t*>(args.outlier_columns.data);
  const int64_t columns = args.columns;
  if (args.threshold == 0) {
    memset(flags, 0, columns);
    return;
  }
  const uint32_t* found = column_maxima<V, T>(
      context, args, [limit = args.threshold](float value) { return is_outlier(value, limit) ? 1U : 0U; });
  for (int64_t i = 0; i < columns; ++i) flags[i] = uint8_t(found[i]);
}

template <class V, class T>
void encode_patch(const QuantizeInt8& args, const Patch& patch, const float* absmax) {
  const float limit = outlier_limit(args.threshold);
  float multipliers[kColumnPiece];
  for (int64_t i = 0; i < patch.count; ++i) multipliers[i] = int8_multiplier(absmax[i]);
  for (int64_t row = patch.first_row; row < patch.end_row; ++row) {
    const T* input = static_cast<const T*>(args.input.data) + row * args.columns + patch.first;
    uint8_t* codes = static_cast<uint8_t*>(args.codes.data) + row * args.columns + patch.first;
    for_each_vector<V>(patch.count, [=, &multipliers]<class W>(W, int64_t first) {
      const FloatLanes<W> values(input + first);
      store_low_bytes<W>(codes + first, [&](int i) {
        return int8_code_bits(unless_outlier(values.at[i], limit), multipliers[first + i]);
      });
    });
  }
}

template <class V>
void quantize_columns(Context& context, const QuantizeInt8& args) {
  with_dtype(args.dtype, [&]<class T>(T) {
    const uint32_t* largest = column_maxima<V, T>(context, args, [limit = outlier_limit(args.threshold)](float value) {
      return magnitude_bits(unless_outlier(value, limit));
    });
    const auto* absmax = static_cast<float*>(memcpy(args.absmax.data, largest, args.columns * sizeof(float)));
    for_each_patch(context, args, [&](const Patch& patch) { encode_patch<V, T>(args, patch, absmax + patch.first); });
  });
}

}  // namespace
}  // namespace bnb::cpu
