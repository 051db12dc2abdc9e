// 4-bit and 8-bit codes to floats.
#pragma once

#include "cpu/scales.h"

namespace bnb::cpu {
namespace {

// Elements [first, end) of the flat weight: at most kElementsPerTask. Those before `readable` exist.
template <class V, class T>
void decode_span(const Weight4& weight, int64_t first, int64_t end, int64_t readable, T* output) {
  const auto* packed = static_cast<const uint8_t*>(weight.packed.data);
  const float* values = weight.codebook->values;
  const int shift = weight.scales.block_shift;
  const int64_t first_block = first >> shift;
  float scales[(kElementsPerTask >> kMinBlockShift) + 1];
  decode_scales<V>(view_of(weight.scales), first_block, ((end - 1) >> shift) - first_block + 1, scales);

  const auto scale_at = [&](int64_t i) { return scales[(i >> shift) - first_block]; };
  const auto one_by_one = [&](int64_t i, int64_t stop) {
    for (; i < stop; ++i) Scalar::store(output + (i - first), values[code_in_byte(packed[i / 2], i)] * scale_at(i));
  };
  const auto decode_to = [&](T* to, int64_t i, int64_t count, float scale) {
    const auto table = V::scaled(values, scale);
    for (int64_t j = 0; j < count; j += 2 * V::kLanes) V::decode(packed + ((i + j) >> 1), table, to + j);
  };
  const auto by_vectors = [&](int64_t i, int64_t stop, float scale) {
    decode_to(output + (i - first), i, stop - i, scale);
  };
  const int64_t first_whole = round_up(first, 32);
  const int64_t end_whole = end & -32;
  if (first_whole >= end_whole) {
    if (round_up(end, 32) > readable) return one_by_one(first, end);
    // The span is cut from the one or two runs of 32 that it touches.
    T runs[64];
    for (int64_t i = first & -32, j = 0; i < end; i += 32, j += 32) decode_to(runs + j, i, 32, scale_at(i));
    memcpy(output, runs + (first & 31), (end - first) * sizeof(T));
    return;
  }
  // A ragged end is decoded as 32 elements that reach into the middle, which is then written over them.
  if (const int64_t paired = round_up(first, 2); first < first_whole) {
    one_by_one(first, paired);
    by_vectors(paired, paired + 32, scale_at(first));
  }
  if (const int64_t paired = end & -2; end_whole < end) {
    one_by_one(paired, end);
    by_vectors(paired - 32, paired, scale_at(end_whole));
  }
  for (int64_t i = first_whole, stop = 0; i < end_whole; i = stop) {
    stop = lesser(end_whole, ((i >> shift) + 1) << shift);
    by_vectors(i, stop, scale_at(i));
  }
}

// The processor does not foresee short rows that lie far apart.
template <class V>
void prefetch_span(const Weight4& weight, int64_t first, int64_t count) {
  const ScaleView scales = view_of(weight.scales);
  for (int64_t i = 0; i < lesser(count, 1024); i += 128) V::prefetch(weight.packed.data, (first + i) / 2);
  V::prefetch(scales.absmax, (first >> scales.block_shift) * (scales.nested_map != nullptr ? 1 : 4));
}

template <class V>
void dequantize_4bit(Context& context, const Dequantize4& args) {
  // Rows are cut into pieces, so that one long row spreads over the threads as well as many short ones.
  const int64_t piece = lesser(args.columns, kElementsPerTask);
  const int64_t pieces = ceil_div(args.columns, piece);
  const int64_t last_row = (args.picks.rows.data != nullptr ? args.picks.limit : args.rows) - 1;
  const int64_t readable = args.first + last_row * args.pitch + args.columns;
  with_dtype(args.dtype, [&](auto type) {
    auto* output = static_cast<decltype(type)*>(args.output.data);
    parallel_for(context, args.rows * pieces, kElementsPerTask / piece, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t row = task / pieces;
        const int64_t column = task % pieces * piece;
        const int64_t first = args.first + picked_row(args.picks, row) * args.pitch + column;
        if (pieces == 1 && args.picks.rows.data == nullptr)
          prefetch_span<V>(args.weight, first + 8 * args.pitch, piece);
        decode_span<V>(args.weight, first, first + lesser(piece, args.columns - column), readable,
                       output + row * args.output_pitch + column);
      }
    });
  });
}

template <class V>
void dequantize_8bit(Context& context, const Dequantize8& args) {
  const ScaleView scales = view_of(args.scales);
  const int64_t blocksize = int64_t{1} << scales.block_shift;
  const auto* codes = static_cast<const uint8_t*>(args.codes.data);
  const auto* map = static_cast<const float*>(args.map.data);
  with_dtype(args.dtype, [&](auto type) {
    auto* output = static_cast<decltype(type)*>(args.output.data);
    parallel_for(context, ceil_div(args.count, blocksize), kElementsPerTask / blocksize,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t block = begin; block < end; ++block) {
                     const int64_t first = block * blocksize;
                     decode_bytes<V>(codes + first, map, block_scale(scales, block),
                                     lesser(blocksize, args.count - first), output + first);
                   }
                 });
  });
}

}  // namespace
}  // namespace bnb::cpu
