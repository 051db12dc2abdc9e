// The products that decode the weight to floats, plain and grouped.
// With routes, a task has one row and reads that row's expert.
#include "format/int8.h"
#include "metal/common.metal"

struct Rows8 {
  const device int8_t* codes;
  const device float* absmax;
};

// A run of one row, with zeros past its end.
static inline void decode_row(const thread Weight& weight, int64_t row, int64_t column, int64_t k,
                              thread float (&to)[kRun]) {
  decode_run(weight, row * k + column, k - column, to);
}

static inline void decode_row(const thread Rows8& weight, int64_t row, int64_t column, int64_t k,
                              thread float (&to)[kRun]) {
  const float unit = int8_step(weight.absmax[row]);
  for (int i = 0; i < kRun; ++i) to[i] = column + i < k ? float(weight.codes[row * k + column + i]) * unit : 0.0F;
}

#define PRODUCT_PARAMETERS                                                                                       \
  const device int64_t *routes, const device Element *input, const device Element *bias, device Element *output, \
      const constant ProductArguments &args

struct Rows {
  int64_t first;
  int count;
  int64_t first_weight_row;
  bool routed;  // to a matrix that exists
};

static inline Rows rows_at(const constant ProductArguments& args, const device int64_t* routes, int64_t tile) {
  const int64_t first = tile * args.tile_rows;
  const int64_t expert = args.experts > 0 ? routes[first] : 0;
  const bool routed = expert >= 0 && expert < greater(args.experts, 1);
  return {first, int(lesser(args.tile_rows, args.m - first)), routed ? expert * args.n : 0, routed};
}

// Lanes share the reduction of kTile outputs.
template <class Stored>
static inline void multiply(const thread Stored& weight, PRODUCT_PARAMETERS, int64_t task, uint lane) {
  const int64_t across = ceil_div(args.n, kTile);
  const Rows rows = rows_at(args, routes, task / across);
  const int64_t first_feature = task % across * kTile;
  const device Element* first_input = input + rows.first / args.fan * args.k;

  float sums[kTile][kTile] = {};
  for (int64_t column = lane * kRun; column < args.k && rows.routed; column += kSpan) {
    float weights[kTile][kRun];
    for (int f = 0; f < kTile; ++f) {
      const int64_t feature = lesser(first_feature + f, args.n - 1);
      decode_row(weight, rows.first_weight_row + feature, column, args.k, weights[f]);
    }
    for (int r = 0; r < kTile; ++r) {
      if (r >= rows.count) break;
      float run[kTile] = {};
      for (int i = 0; i < kRun; ++i) {
        const float x = column + i < args.k ? widen(first_input[r * args.k + column + i]) : 0.0F;
        for (int f = 0; f < kTile; ++f) run[f] = metal::fma(weights[f][i], x, run[f]);
      }
      for (int f = 0; f < kTile; ++f) sums[r][f] += run[f];
    }
  }
  for (int r = 0; r < kTile; ++r) {
    if (r >= rows.count) break;
    for (int f = 0; f < kTile; ++f) {
      const float sum = metal::simd_sum(sums[r][f]);
      const int64_t feature = first_feature + f;
      if (lane == 0 && feature < args.n)
        output[(rows.first + r) * args.n + feature] = narrow(args.has_bias ? sum + widen(bias[feature]) : sum);
    }
  }
}

// Four lanes lie along a weight row, and eight such groups take the rows in turn.
template <class Stored>
static inline void multiply_transposed(const thread Stored& weight, PRODUCT_PARAMETERS, int64_t task, uint lane) {
  const int along = kColumnsOfTask / kRun;
  const int down = kSimdLanes / along;
  const int64_t across = ceil_div(args.k, kColumnsOfTask);
  const Rows rows = rows_at(args, routes, task / across);
  const int64_t column = task % across * kColumnsOfTask + lane % along * kRun;
  const device Element* first_input = input + rows.first / args.fan * args.n;

  float sums[kTile][kRun] = {};
  for (int64_t feature = lane / along; feature < args.n && rows.routed; feature += down) {
    float weights[kRun];
    decode_row(weight, rows.first_weight_row + feature, column, args.k, weights);
    for (int r = 0; r < kTile; ++r) {
      if (r >= rows.count) break;
      const float x = widen(first_input[r * args.n + feature]);
      for (int i = 0; i < kRun; ++i) sums[r][i] = metal::fma(weights[i], x, sums[r][i]);
    }
  }
  for (int r = 0; r < kTile; ++r) {
    if (r >= rows.count) break;
    for (int i = 0; i < kRun; ++i) {
      float sum = sums[r][i];
      for (int apart = along; apart < kSimdLanes; apart *= 2) sum += metal::simd_shuffle_xor(sum, ushort(apart));
      if (int(lane) < along && column + i < args.k)
        output[(rows.first + r) * args.k + column + i] = narrow(args.has_bias ? sum + widen(bias[column + i]) : sum);
    }
  }
}

kernel void product_4bit(WEIGHT_PARAMETERS, PRODUCT_PARAMETERS, TASK_PARAMETERS) {
  multiply(WEIGHT, routes, input, bias, output, args, TASK, lane);
}

kernel void product_4bit_transposed(WEIGHT_PARAMETERS, PRODUCT_PARAMETERS, TASK_PARAMETERS) {
  multiply_transposed(WEIGHT, routes, input, bias, output, args, TASK, lane);
}

kernel void grouped_int8(const device int8_t* codes, const device float* absmax, PRODUCT_PARAMETERS, TASK_PARAMETERS) {
  multiply(Rows8{codes, absmax}, routes, input, bias, output, args, TASK, lane);
}

kernel void grouped_int8_transposed(const device int8_t* codes, const device float* absmax, PRODUCT_PARAMETERS,
                                    TASK_PARAMETERS) {
  multiply_transposed(Rows8{codes, absmax}, routes, input, bias, output, args, TASK, lane);
}
