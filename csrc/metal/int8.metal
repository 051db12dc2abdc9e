// LLM.int8: its codes, and its product.
#include "format/int8.h"
#include "metal/common.metal"

// A lane has one column.
kernel void find_outlier_columns(const device Element* input, device uint8_t* outlier_columns,
                                 const constant RowArguments& args, TASK_PARAMETERS) {
  const int64_t column = TASK * kSimdLanes + lane;
  if (column >= args.columns) return;
  bool found = false;
  for (int64_t row = 0; row < args.rows && args.threshold > 0; ++row) {
    found = found || is_outlier(widen(input[row * args.columns + column]), args.threshold);
  }
  outlier_columns[column] = found ? 1 : 0;
}

kernel void quantize_rows(const device Element* input, const device uint8_t* outlier_columns, device uint8_t* codes,
                          device float* absmax, const constant RowArguments& args, TASK_PARAMETERS) {
  const int64_t first = TASK * args.columns;
  uint32_t largest = 0;
  for (int64_t i = lane; i < args.columns; i += kSimdLanes) {
    const float value = widen(input[first + i]);
    if (!is_outlier(value, outlier_limit(args.threshold))) largest = larger_magnitude(largest, value);
  }
  const float scale = float_of(metal::simd_max(largest));
  if (lane == 0) absmax[TASK] = scale;
  for (int64_t i = lane; i < args.columns; i += kSimdLanes) {
    codes[first + i] =
        outlier_columns[i] != 0 ? 0 : uint8_t(int8_code_bits(widen(input[first + i]), int8_multiplier(scale)));
  }
}

// A lane has one column.
kernel void quantize_columns(const device Element* input, device uint8_t* codes, device float* absmax,
                             const constant RowArguments& args, TASK_PARAMETERS) {
  const int64_t column = TASK * kSimdLanes + lane;
  if (column >= args.columns) return;
  const int64_t count = args.rows * args.columns;
  const float limit = outlier_limit(args.threshold);
  uint32_t largest = 0;
  for (int64_t i = column; i < count; i += args.columns) {
    largest = larger_magnitude(largest, unless_outlier(widen(input[i]), limit));
  }
  absmax[column] = float_of(largest);
  const float multiplier = int8_multiplier(float_of(largest));
  for (int64_t i = column; i < count; i += args.columns) {
    codes[i] = uint8_t(int8_code_bits(unless_outlier(widen(input[i]), limit), multiplier));
  }
}

kernel void dequantize_rows(const device int8_t* codes, const device float* absmax, PICK_PARAMETERS,
                            device Element* output, const constant RowArguments& args, TASK_PARAMETERS) {
  const int64_t source = picked_row(picks, limit, TASK);
  const float unit = source < 0 ? not_a_number() : int8_step(absmax[source]);
  for (int64_t i = lane; i < args.columns; i += kSimdLanes) {
    output[TASK * args.columns + i] = narrow(float(codes[greater(source, 0) * args.columns + i]) * unit);
  }
}

kernel void dequantize_sums(const device int32_t* sums, const device float* row_absmax,
                            const device float* column_absmax, const device float* bias, device Element* output,
                            const constant SumArguments& args, TASK_PARAMETERS) {
  for (int64_t i = lane; i < args.columns; i += kSimdLanes) {
    const float value = scaled_sum(sums[TASK * args.columns + i], row_absmax[TASK], column_absmax[i]);
    output[TASK * args.columns + i] = narrow(args.has_bias ? value + bias[i] : value);
  }
}

// Lanes share the reduction of kTile rows by kTile outputs. Past the edges, the last one is computed again and dropped.
kernel void product_int8(const device int8_t* weight, const device float* weight_absmax, const device Element* input,
                         const device int8_t* codes, const device float* absmax, const device uint8_t* outlier_columns,
                         const device Element* bias, device Element* output, const constant ProductArguments& args,
                         TASK_PARAMETERS) {
  const int64_t across = ceil_div(args.n, kTile);
  const int64_t first_row = TASK / across * kTile;
  const int64_t first_feature = TASK % across * kTile;
  const int rows = int(lesser(kTile, args.m - first_row));
  int32_t sums[kTile][kTile] = {};
  float outliers[kTile][kTile] = {};
  for (int64_t column = lane; column < args.k; column += kSimdLanes) {
    int32_t weights[kTile];
    for (int f = 0; f < kTile; ++f) weights[f] = weight[lesser(first_feature + f, args.n - 1) * args.k + column];
    for (int r = 0; r < kTile; ++r) {
      if (r >= rows) break;
      const int64_t element = (first_row + r) * args.k + column;
      if (outlier_columns[column] != 0) {
        for (int f = 0; f < kTile; ++f) outliers[r][f] += float(weights[f]) * widen(input[element]);
      } else {
        for (int f = 0; f < kTile; ++f) sums[r][f] += weights[f] * codes[element];
      }
    }
  }
  for (int r = 0; r < kTile; ++r) {
    if (r >= rows) break;
    for (int f = 0; f < kTile; ++f) {
      const float sum =
          float(metal::simd_sum(sums[r][f])) * int8_step(absmax[first_row + r]) + metal::simd_sum(outliers[r][f]);
      const int64_t feature = first_feature + f;
      if (lane == 0 && feature < args.n) {
        const float shift = args.has_bias ? widen(bias[feature]) : 0.0F;
        output[(first_row + r) * args.n + feature] = narrow(sum * int8_step(weight_absmax[feature]) + shift);
      }
    }
  }
}
