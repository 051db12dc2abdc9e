// Floats to and from 4-bit and 8-bit codes. A quantizing task is one block, and a decoding task one span.
#include "format/scale_search.h"
#include "metal/common.metal"

struct Block {
  const device Element* values;
  int count;
  float shift;
};

static inline Block block_at(const device Element* input, const constant QuantizeArguments& args, int64_t task,
                             float shift) {
  const int64_t first = task << args.block_shift;
  return {input + first, int(lesser(1 << args.block_shift, args.count - first)), shift};
}

static inline float value_at(const thread Block& block, int i) {
  return i < block.count ? widen(block.values[i]) - block.shift : 0.0F;
}

static inline float absmax_of(const thread Block& block, uint lane) {
  uint32_t largest = 0;
  for (int i = lane; i < block.count; i += kSimdLanes) largest = larger_magnitude(largest, value_at(block, i));
  return float_of(metal::simd_max(largest));
}

static inline int code_in_book(const constant Codebook4& codebook, float value) {
  // FP4's cut at zero is a subnormal, which the GPU may read as zero.
  if (codebook.sign_bit && value == 0) return 0;
  int rank = 0;
  for (int stride = 8; stride > 0; stride /= 2) rank += value > codebook.cuts[rank + stride - 1] ? stride : 0;
  return codebook.code_of_rank[rank];
}

static inline float search_scale(const thread Block& block, const constant Codebook4& codebook, float absmax,
                                 uint lane) {
  const float reciprocal = block_reciprocal(absmax, true);
  Fit best = {0, 0};
  for (int trial = 0; trial < trial_count(codebook.sign_bit); ++trial) {
    float cross = 0;
    float squares = 0;
    for (int i = lane; i < block.count; i += kSimdLanes) {
      const float unit = value_at(block, i) * reciprocal;
      const float nearest = codebook.values[code_in_book(codebook, unit * trial_reciprocal(trial))];
      cross += unit * nearest;
      squares += nearest * nearest;
    }
    best = better_fit(best, metal::simd_sum(cross), metal::simd_sum(squares));
  }
  return searched_scale(absmax, best);
}

kernel void quantize_4bit(const device Element* input, device uint8_t* codes, device float* scales,
                          const constant Codebook4& codebook, const constant QuantizeArguments& args, TASK_PARAMETERS) {
  const Block block = block_at(input, args, TASK, 0);
  float scale = absmax_of(block, lane);
  if (args.search) scale = search_scale(block, codebook, scale, lane);
  if (lane == 0) scales[TASK] = scale;
  const float reciprocal = block_reciprocal(scale, args.exact_zeros);
  for (int i = 2 * lane; i < block.count; i += 2 * kSimdLanes) {
    codes[((TASK << args.block_shift) + i) >> 1] =
        uint8_t(code_in_book(codebook, value_at(block, i) * reciprocal) << 4 |
                code_in_book(codebook, value_at(block, i + 1) * reciprocal));
  }
}

kernel void quantize_8bit(const device Element* input, const device float* offset, const device float* map,
                          device uint8_t* codes, device float* scales, const constant QuantizeArguments& args,
                          TASK_PARAMETERS) {
  const Block block = block_at(input, args, TASK, args.has_offset ? *offset : 0.0F);
  const float scale = absmax_of(block, lane);
  if (lane == 0) scales[TASK] = scale;
  const float reciprocal = block_reciprocal(scale, args.exact_zeros);
  for (int i = lane; i < block.count; i += kSimdLanes) {
    codes[(TASK << args.block_shift) + i] = uint8_t(code_in_map(map, value_at(block, i) * reciprocal));
  }
}

kernel void dequantize_4bit(WEIGHT_PARAMETERS, PICK_PARAMETERS, device Element* output,
                            const constant WindowArguments& args, TASK_PARAMETERS) {
  const Weight weight = WEIGHT;
  const int64_t spans = ceil_div(args.columns, kSpan);
  const int64_t row = TASK < spans ? 0 : TASK / spans;
  const int64_t column = (TASK - row * spans) * kSpan + lane * kRun;
  const int64_t source = picked_row(picks, limit, row);
  float decoded[kRun];
  decode_run(weight, args.first + greater(source, 0) * args.pitch + column, args.columns - column, decoded);
  for (int i = 0; i < kRun; ++i) {
    if (column + i < args.columns)
      output[row * args.output_pitch + column + i] = narrow(source < 0 ? not_a_number() : decoded[i]);
  }
}

kernel void dequantize_8bit(const device uint8_t* codes, const device float* map, SCALE_PARAMETERS,
                            device Element* output, const constant int64_t& count, TASK_PARAMETERS) {
  const ScaleView scales = SCALES;
  const int64_t first = TASK * kSpan + lane * kRun;
  if (first >= count) return;
  const float scale = block_scale(scales, first >> scales.block_shift);
  for (int64_t i = first; i < lesser(first + kRun, count); ++i) output[i] = narrow(map[codes[i]] * scale);
}
