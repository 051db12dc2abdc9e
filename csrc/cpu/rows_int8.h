// A matrix to and from int8 codes with one scale a row.
#pragma once

#include "cpu/columns_int8.h"

namespace bnb::cpu {
namespace {

template <class V, class T>
BNB_INLINE float quantize_row(const T* input, int64_t columns, float limit, const uint8_t* outlier_columns,
                              uint8_t* codes) {
  auto largest = V::zeros();
  for_each_vector<V>(columns, [&]<class W>(W, int64_t first) {
    const FloatLanes<W> values(input + first);
    float kept[W::kLanes];
    store_lanes<W>(kept, [&](int i) { return unless_outlier(values.at[i], limit); });
    largest = V::max_magnitude(largest, W::kLanes == 1 ? V::splat(kept[0]) : V::load(kept));
  });
  const float absmax = V::largest(largest);
  const float multiplier = int8_multiplier(absmax);
  for_each_vector<V>(columns, [=]<class W>(W, int64_t first) {
    const FloatLanes<W> values(input + first);
    const ByteLanes<W> dropped(outlier_columns + first);
    store_low_bytes<W>(codes + first,
                       [&](int i) { return int8_code_bits(values.at[i], multiplier) & (dropped.at[i] - 1); });
  });
  return absmax;
}

template <class V>
void quantize_rows(Context& context, const QuantizeInt8& args) {
  with_dtype(args.dtype, [&]<class T>(T) {
    find_outlier_columns<V, T>(context, args);
    parallel_for(context, args.rows, kElementsPerTask / args.columns, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        static_cast<float*>(args.absmax.data)[row] =
            quantize_row<V>(static_cast<const T*>(args.input.data) + row * args.columns, args.columns,
                            outlier_limit(args.threshold), static_cast<const uint8_t*>(args.outlier_columns.data),
                            static_cast<uint8_t*>(args.codes.data) + row * args.columns);
      }
    });
  });
}

// `fill(row, its output)`
template <class Arguments, class Fill>
void fill_rows(Context& context, const Arguments& args, const Fill& fill) {
  with_dtype(args.dtype, [&]<class T>(T) {
    parallel_for(context, args.rows, kElementsPerTask / args.columns, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) fill(row, static_cast<T*>(args.output.data) + row * args.columns);
    });
  });
}

template <class V>
void dequantize_rows(Context& context, const DequantizeRows& args) {
  fill_rows(context, args, [&](int64_t row, auto* output) {
    const int64_t source = picked_row(args.picks, row);
    const float step = int8_step(static_cast<const float*>(args.absmax.data)[source]);
    const uint8_t* codes = static_cast<const uint8_t*>(args.codes.data) + source * args.columns;
    for_each_vector<V>(args.columns, [=]<class W>(W, int64_t first) {
      const ByteLanes<W> bytes(codes + first);
      // GCC turns the usual pair of shifts into narrowing and widening again, which is several times slower.
      store_lanes<W>(output + first, [&](int i) { return float(int32_t(bytes.at[i] ^ 128) - 128) * step; });
    });
  });
}

template <class V>
void dequantize_sums(Context& context, const DequantizeSums& args) {
  fill_rows(context, args, [&](int64_t row, auto* output) {
    const int32_t* sums = static_cast<const int32_t*>(args.sums.data) + row * args.columns;
    const float of_row = static_cast<const float*>(args.row_absmax.data)[row];
    const auto* of_columns = static_cast<const float*>(args.column_absmax.data);
    const auto* bias = static_cast<const float*>(args.bias.data);
    for_each_vector<V>(args.columns, [=]<class W>(W, int64_t first) {
      const auto scaled = [&](int i) { return scaled_sum(sums[first + i], of_row, of_columns[first + i]); };
      if (bias == nullptr) return store_lanes<W>(output + first, scaled);
      store_lanes<W>(output + first, [&](int i) { return scaled(i) + bias[first + i]; });
    });
  });
}

}  // namespace
}  // namespace bnb::cpu
