// Floats to 4-bit and 8-bit codes: a block's absmax, then a binary search in every lane.
#pragma once

#include "cpu/cut_tree.h"
#include "format/scale_search.h"

namespace bnb::cpu {
namespace {

constexpr int64_t kRun = int64_t{1} << kMaxBlockShift;

// Calls `emit(first, count, ranks)` for runs of whole blocks. `ranks` is padded to 32 with the rank of zero.
// Before that, `rescale(values, blocks, absmax)` may change the blocks' scales.
template <class V, class T, class Tree, class Rescale, class Emit>
void rank_blocks(Context& context, const Quantize& args, const Tree& tree, const Rescale& rescale, const Emit& emit) {
  const int64_t blocksize = int64_t{1} << args.block_shift;
  const float shift = args.offset.data != nullptr ? -*static_cast<const float*>(args.offset.data) : 0.0F;

  parallel_for(context, ceil_div(args.count, kRun), kElementsPerTask / kRun, [&](int64_t begin, int64_t end) {
    alignas(64) float values[kRun];
    alignas(64) uint8_t ranks[kRun];
    for (int64_t first = begin * kRun; first < end * kRun; first += kRun) {
      const int64_t count = lesser(kRun, args.count - first);
      const int64_t blocks = ceil_div(count, blocksize);
      const int64_t padded = round_up(blocks * blocksize, 64);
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
      rescale(values, blocks, absmax);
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

// Replaces each absmax of a run with the scale of least error. `values` is padded to 64.
template <class V>
void search_scales(const CutTree<V, 4>& tree, const Codebook4& codebook, int block_shift, const float* values,
                   int64_t blocks, float* scales) {
  const int64_t padded = round_up(blocks << block_shift, 64);
  float value_of_rank[16];
  for (int rank = 0; rank < 16; ++rank) value_of_rank[rank] = codebook.values[codebook.code_of_rank[rank]];
  alignas(64) float units[kRun];
  alignas(64) float tried[kRun];
  alignas(64) uint8_t ranks[kRun];
  Fit best[kRun >> kMinBlockShift] = {};
  for (int64_t first = 0; first < padded; first += 32) {
    const float reciprocal = block_reciprocal(scales[lesser(first >> block_shift, blocks - 1)], true);
    for (int64_t i = first; i < first + 32; ++i) units[i] = values[i] * reciprocal;
  }
  for (int trial = 0; trial < trial_count(codebook.sign_bit); ++trial) {
    const auto reciprocal = V::splat(trial_reciprocal(trial));
    for (int64_t i = 0; i < padded; i += V::kLanes) V::store(tried + i, V::mul(V::load(units + i), reciprocal));
    tree.rank_all(tried, padded, ranks);
    for (int64_t block = 0; block < blocks; ++block) {
      typename V::Floats sums[4] = {};
      for (int64_t i = block << block_shift; i < (block + 1) << block_shift; i += V::kLanes) {
        const auto nearest = V::template lookup<16>(value_of_rank, V::load_bytes(ranks + i));
        sums[0] = V::mul_add(V::load(units + i), nearest, sums[0]);
        sums[1] = V::mul_add(nearest, nearest, sums[1]);
      }
      float totals[4] = {};
      V::add_sums(sums, totals);
      best[block] = better_fit(best[block], totals[0], totals[1]);
    }
  }
  for (int64_t block = 0; block < blocks; ++block) scales[block] = searched_scale(scales[block], best[block]);
}

template <class V>
void quantize_4bit(Context& context, const Quantize& args, const Codebook4& codebook) {
  const CutTree<V, 4> tree([&](int i) { return codebook.cuts[i]; });
  const auto emit = [&](int64_t first, int64_t count, const uint8_t* ranks) {
    uint8_t packed[1 << (kMaxBlockShift - 1)];
    for (int64_t i = 0; i < count; i += 32) V::pack32(ranks + i, codebook.code_of_rank, packed + i / 2);
    memcpy(static_cast<uint8_t*>(args.codes.data) + first / 2, packed, ceil_div(count, 2));
  };
  const auto rescale = [&](const float* values, int64_t blocks, float* scales) {
    if (args.search) search_scales(tree, codebook, args.block_shift, values, blocks, scales);
  };
  with_dtype(args.dtype, [&](auto type) { rank_blocks<V, decltype(type)>(context, args, tree, rescale, emit); });
}

template <class V>
void quantize_8bit(Context& context, const Quantize& args, Buffer map) {
  const CodeSearch<V> tree(static_cast<const float*>(map.data), args.count);
  const auto emit = [&](int64_t first, int64_t count, const uint8_t* ranks) {
    memcpy(static_cast<uint8_t*>(args.codes.data) + first, ranks, count);
  };
  with_dtype(args.dtype, [&](auto type) { rank_blocks<V, decltype(type)>(context, args, tree, [](auto...) {}, emit); });
}

}  // namespace
}  // namespace bnb::cpu
