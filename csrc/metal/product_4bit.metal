// The fused 4-bit products, plain and grouped. With routes, a task has one row and reads that row's expert.
#include "metal/common.metal"

struct Rows {
  int64_t first;
  int count;
  int64_t first_weight;
  bool routed;  // to a matrix that exists
};

static inline Rows rows_at(const constant ProductArguments& args, const device int64_t* routes, int64_t tile) {
  const int64_t first = tile * args.tile_rows;
  const int64_t expert = args.experts > 0 ? routes[first] : 0;
  const bool routed = expert >= 0 && expert < greater(args.experts, 1);
  return {first, int(lesser(args.tile_rows, args.m - first)), routed ? expert * args.n * args.k : 0, routed};
}

// Lanes share the reduction of kTile outputs.
kernel void product_4bit(WEIGHT_PARAMETERS, const device int64_t* routes, const device Element* input,
                         const device Element* bias, device Element* output, const constant ProductArguments& args,
                         TASK_PARAMETERS) {
  const Weight weight = WEIGHT;
  const int64_t across = ceil_div(args.n, kTile);
  const Rows rows = rows_at(args, routes, TASK / across);
  const int64_t first_feature = TASK % across * kTile;
  const device Element* first_input = input + rows.first / args.fan * args.k;

  float sums[kTile][kTile] = {};
  for (int64_t column = lane * kRun; column < args.k && rows.routed; column += kSpan) {
    float weights[kTile][kRun];
    for (int f = 0; f < kTile; ++f) {
      const int64_t feature = lesser(first_feature + f, args.n - 1);
      decode_run(weight, rows.first_weight + feature * args.k + column, args.k - column, weights[f]);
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
kernel void product_4bit_transposed(WEIGHT_PARAMETERS, const device int64_t* routes, const device Element* input,
                                    const device Element* bias, device Element* output,
                                    const constant ProductArguments& args, TASK_PARAMETERS) {
  const Weight weight = WEIGHT;
  const int along = kColumnsOfTask / kRun;
  const int down = kSimdLanes / along;
  const int64_t across = ceil_div(args.k, kColumnsOfTask);
  const Rows rows = rows_at(args, routes, TASK / across);
  const int64_t column = TASK % across * kColumnsOfTask + lane % along * kRun;
  const device Element* first_input = input + rows.first / args.fan * args.n;

  float sums[kTile][kRun] = {};
  for (int64_t feature = lane / along; feature < args.n && rows.routed; feature += down) {
    float weights[kRun];
    decode_run(weight, rows.first_weight + feature * args.k + column, args.k - column, weights);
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
