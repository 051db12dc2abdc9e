// What the shaders share. They are compiled once for each dtype, which BNB_DTYPE numbers as DType does.
// A threadgroup is one SIMD group, so none of them needs a barrier.
#include "format/nearest.h"
#include "format/scales.h"
#include "metal/arguments.h"

using namespace bnb;

#if BNB_DTYPE == 2 && __METAL_VERSION__ < 310
using Element = uint16_t;
static inline float widen(Element value) { return float_of(uint32_t(value) << 16); }
static inline Element narrow(float value) { return bfloat16_bits(value); }
#else
#if BNB_DTYPE == 0
using Element = float;
#elif BNB_DTYPE == 1
using Element = half;
#else
using Element = bfloat;
#endif
static inline float widen(Element value) { return float(value); }
static inline Element narrow(float value) { return Element(value); }
#endif

// Buffers are numbered in the order of the parameters. These end every kernel's.
#define TASK_PARAMETERS                                                            \
  const constant int64_t &first_task, uint group [[threadgroup_position_in_grid]], \
      uint lane [[thread_index_in_simdgroup]]
#define TASK (first_task + group)

#define SCALE_PARAMETERS                                                                           \
  const device uint8_t *absmax, const device float *nested_absmax, const device float *nested_map, \
      const device float *offset, const constant ScaleArguments &nesting
#define SCALES                                                                                                      \
  ScaleView {                                                                                                       \
    absmax, nested_absmax, nesting.nested ? nested_map : nullptr, offset, nesting.block_shift, nesting.nested_shift \
  }

#define WEIGHT_PARAMETERS const device uint8_t *packed, SCALE_PARAMETERS, const constant Codebook4 &codebook
#define WEIGHT \
  Weight { packed, SCALES, codebook.values }

// Without picks the limit is 0. Metal has no way to fail later, so a row of -1 stands for NaN.
#define PICK_PARAMETERS const device int64_t *picks, const constant int64_t &limit
static inline int64_t picked_row(PICK_PARAMETERS, int64_t row) {
  return limit == 0 ? row : picks[row] >= 0 && picks[row] < limit ? picks[row] : -1;
}

struct Weight {
  const device uint8_t* packed;
  ScaleView scales;
  const constant float* values;
};

// `count` weights from `first` on, at most a run, with zeros after them.
static inline void decode_run(const thread Weight& weight, int64_t first, int64_t count, thread float (&to)[kRun]) {
  if ((first & (kRun - 1)) == 0 && count >= kRun) {
    const float scale = block_scale(weight.scales, first >> weight.scales.block_shift);
    const uchar4 bytes = *reinterpret_cast<const device packed_uchar4*>(weight.packed + (first >> 1));
    for (int i = 0; i < kRun; ++i) to[i] = weight.values[code_in_byte(bytes[i / 2], i)] * scale;
    return;
  }
  for (int i = 0; i < kRun; ++i) {
    const int64_t element = first + i;
    to[i] = i < count ? weight.values[code_in_byte(weight.packed[element >> 1], element)] *
                            block_scale(weight.scales, element >> weight.scales.block_shift)
                      : 0.0F;
  }
}

static inline uint32_t larger_magnitude(uint32_t so_far, float value) {
  return metal::max(so_far, magnitude_bits(value));
}
