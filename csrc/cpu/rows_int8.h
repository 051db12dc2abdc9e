// A matrix to and from int8 codes with one scale a row. The loops are plain, for the compiler to vectorize.
#pragma once

#include "cpu/simd_scalar.h"

namespace bnb::cpu {
namespace {

constexpr int64_t kRowPiece = 1024;

template <class V, class T>
void find_outlier_columns(Context& context, const QuantizeInt8& args) {
  const float limit = outlier_limit(args.threshold);
  const int64_t grain = kElementsPerTask / (kRowPiece * args.rows);
  parallel_for(context, ceil_div(args.columns, kRowPiece), grain, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kRowPiece; first < end * kRowPiece; first += kRowPiece) {
      const int64_t count = lesser(kRowPiece, args.columns - first);
      float values[kRowPiece];
      int32_t found[kRowPiece] = {};
      for (int64_t row = 0; row < args.rows && args.threshold > 0; ++row) {
        load_floats<V>(static_cast<const T*>(args.input.data) + row * args.columns + first, count, values);
        for (int64_t i = 0; i < count; ++i) found[i] |= is_outlier(values[i], limit) ? 1 : 0;
      }
      for (int64_t i = 0; i < count; ++i)
        static_cast<uint8_t*>(args.outlier_columns.data)[first + i] = uint8_t(found[i]);
    }
  });
}

template <class V, class T>
float quantize_row(const T* input, int64_t columns, float limit, const uint8_t* outlier_columns, uint8_t* codes) {
  float values[kRowPiece];
  uint32_t largest = 0;
  for (int64_t first = 0; first < columns; first += kRowPiece) {
    const int64_t count = lesser(kRowPiece, columns - first);
    load_floats<V>(input + first, count, values);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t bits = magnitude_bits(unless_outlier(values[i], limit));
      largest = bits > largest ? bits : largest;
    }
  }
  const float multiplier = int8_multiplier(float_of(largest));
  for (int64_t first = 0; first < columns; first += kRowPiece) {
    const int64_t count = lesser(kRowPiece, columns - first);
    load_floats<V>(input + first, count, values);
    for (int64_t i = 0; i < count; ++i) {
      codes[first + i] = uint8_t(int8_code_bits(values[i], multiplier) & (outlier_columns[first + i] - 1U));
    }
  }
  return float_of(largest);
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

// `decode(row, first column, count, floats)` makes a piece of the output.
template <class V, class Arguments, class Decode>
void fill_rows(Context& context, const Arguments& args, const Decode& decode) {
  with_dtype(args.dtype, [&]<class T>(T) {
    parallel_for(context, args.rows, kElementsPerTask / args.columns, [&](int64_t begin, int64_t end) {
      float values[kRowPiece];
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t first = 0; first < args.columns; first += kRowPiece) {
          const int64_t count = lesser(kRowPiece, args.columns - first);
          decode(row, first, count, values);
          store_floats<V>(values, count, static_cast<T*>(args.output.data) + row * args.columns + first);
        }
      }
    });
  });
}

template <class V>
void dequantize_rows(Context& context, const DequantizeRows& args) {
  fill_rows<V>(context, args, [&](int64_t row, int64_t first, int64_t count, float* __restrict values) {
    const int64_t source = picked_row(args.picks, row);
    const float step = int8_step(static_cast<const float*>(args.absmax.data)[source]);
    const int8_t* codes = static_cast<const int8_t*>(args.codes.data) + source * args.columns + first;
    for (int64_t i = 0; i < count; ++i) values[i] = float(codes[i]) * step;
  });
}

template <class V>
void dequantize_sums(Context& context, const DequantizeSums& args) {
  fill_rows<V>(context, args, [&](int64_t row, int64_t first, int64_t count, float* __restrict values) {
    const int32_t* sums = static_cast<const int32_t*>(args.sums.data) + row * args.columns + first;
    const float of_row = static_cast<const float*>(args.row_absmax.data)[row];
    const float* of_columns = static_cast<const float*>(args.column_absmax.data) + first;
    for (int64_t i = 0; i < count; ++i) values[i] = scaled_sum(sums[i], of_row, of_columns[i]);
    if (args.bias.data == nullptr) return;
    for (int64_t i = 0; i < count; ++i) values[i] += static_cast<const float*>(args.bias.data)[first + i];
  });
}

}  // namespace
}  // namespace bnb::cpu
