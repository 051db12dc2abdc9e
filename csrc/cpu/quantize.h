// Floats to 4-bit and 8-bit codes: a block's absmax, then a binary search in every lane.
#pragma once

#include "cpu/cut_tree.h"

namespace bnb::cpu {
namespace {

// Calls `emit(first, count, ranks)` for runs of whole blocks. `ranks` is padded to 32 with the rank of zero.
template <class V, class T, class Tree, class Emit>
void rank_blocks(Context& context, const Quantize& args, const Tree& tree, const Emit& emit) {
  constexpr int64_t run = int64_t{1} << kMaxBlockShift;
  const int64_t blocksize = int64_t{1} << args.block_shift;
  const float shift = args.offset.data != nullptr ? -*static_cast<const float*>(args.offset.data) : 0.0F;

  parallel_for(context, ceil_div(args.count, run), kElementsPerTask / run, [&](int64_t begin, int64_t end) {
    alignas(64) float values[run];
    alignas(64) uint8_t ranks[run];
    for (int64_t first = begin * run; first < end * run; first += run) {
      const int64_t count = lesser(run, args.count - first);
      const int64_t blocks = ceil_div(count, blocksize);
      const int64_t padded = ceil_div(blocks * blocksize, 64) * 64;
      const T* input = static_cast<const T*>(args.input.data) + first;
      float* absmax = static_cast<float*>(args.absmax.data) + (first >> args.block_shift);

      int64_t i = 0;
      for (; i + V::kLanes <= count; i += V::kLanes) V::store(values + i, V::add(V::load(input + i), V::splat(shift)));
      for (; i < padded; ++i) values[i] = i < count ? Scalar::load(input + i) + shift : 0.0F;

      bool normalized = true;
      // Separate passes, so that no block waits for its own reduction and division.
      for (int64_t start = 0; start < blocks * blocksize; start += blocksize) {
        auto magnitudes = V::zeros();
        for (i = start; i < start + blocksize; i += V::kLanes)
          magnitudes = V::max_magnitude(magnitudes, V::load(values + i));
        absmax[start >> args.block_shift] = V::largest(magnitudes);
      }
      for (int64_t start = 0; start < blocks * blocksize; start += blocksize) {
        const float reciprocal = block_reciprocal(absmax[start >> args.block_shift], args.exact_zeros);
        normalized = normalized && normalizes(reciprocal);
        for (i = start; i < start + blocksize; i += V::kLanes) {
          V::store(values + i, V::mul(V::load(values + i), V::splat(reciprocal)));
        }
      }
      tree.rank_all(values, padded, ranks, normalized);
      emit(first, count, ranks);
    }
  });
}

template <class V>
void quantize_4bit(Context& context, const Quantize& args, const Codebook4& codebook) {
  const CutTree<V, 4> tree([&](int i) { return codebook.cuts[i]; });
  const auto emit = [&](int64_t first, int64_t count, const uint8_t* ranks) {
    uint8_t packed[1 << (kMaxBlockShift - 1)];
    for (int64_t i = 0; i < count; i += 32) V::pack32(ranks + i, codebook.code_of_rank, packed + i / 2);
    memcpy(static_cast<uint8_t*>(args.codes.data) + first / 2, packed, ceil_div(count, 2));
  };
  with_dtype(args.dtype, [&](auto type) { rank_blocks<V, decltype(type)>(context, args, tree, emit); });
}

template <class V>
void quantize_8bit(Context& context, const Quantize& args, Buffer map) {
  const CodeSearch<V> tree(static_cast<const float*>(map.data), args.count);
  const auto emit = [&](int64_t first, int64_t count, const uint8_t* ranks) {
    memcpy(static_cast<uint8_t*>(args.codes.data) + first, ranks, count);
  };
  with_dtype(args.dtype, [&](auto type) { rank_blocks<V, decltype(type)>(context, args, tree, emit); });
}

}  // namespace
}  // namespace bnb::cpu
