// An optimizer step over many tensors. Each block of state is decoded, updated and encoded while it is in L1.
#pragma once

#include <type_traits>

#include "cpu/cut_tree.h"
#include "cpu/scales.h"

namespace bnb::cpu {
namespace {

template <class V, class T, Rule kRule, bool kQuantized>
class Stepper {
  static constexpr int kMoments = moment_count(kRule);
  static constexpr int64_t kChunk = int64_t{32} * kStateBlock;

  struct Block {
    alignas(64) float p[kStateBlock];
    alignas(64) float g[kStateBlock];
    alignas(64) float moments[kMoments][kStateBlock];
  };
  struct Squares {
    float parameter;
    float direction;
  };

 public:
  Stepper(Context& context, const OptimizerStep& args)
      : args_(args),
        first_chunks_(allocate<int64_t>(context, args.tensor_count + 1)),
        coefficients_(allocate<Coefficients>(context, args.tensor_count)),
        searches_{search_of(args, args.map1), search_of(args, args.map2)} {
    const float lr = args.lr.data != nullptr ? *static_cast<const float*>(args.lr.data) : args.settings.lr;
    first_chunks_[0] = 0;
    for (int64_t i = 0; i < args.tensor_count; ++i) {
      const StepTensor& tensor = args.tensors[i];
      first_chunks_[i + 1] = first_chunks_[i] + ceil_div(tensor.count, kChunk);
      const int64_t number = args.number > 0 ? args.number : ++*static_cast<int64_t*>(tensor.step.data);
      coefficients_[i] = coefficients_for(kRule, args.settings, lr, number, tensor.stream);
    }
  }

  void run(Context& context) const {
    if constexpr (can_clip(kRule)) {
      if (args_.settings.max_unorm > 0) clip(context);
    }
    for_each_block(context, [&](int64_t index, int64_t /*chunk*/, int64_t first, int64_t count, Block& block) {
      const Coefficients c = coefficients_[index];
      for (int64_t i = 0; i < kStateBlock; ++i) {
        float moments[kMoments];
        BNB_UNROLL for (int j = 0; j < kMoments; ++j) moments[j] = block.moments[j][i];
        block.p[i] = guarded_update<kRule, kQuantized>(c, block.p[i], block.g[i], moments);
        BNB_UNROLL for (int j = 0; j < kMoments; ++j) block.moments[j][i] = moments[j];
      }
      if (args_.settings.stochastic && args_.dtype == DType::bf16) {
        for (int64_t i = 0; i < kStateBlock; ++i)
          block.p[i] = round_stochastically(block.p[i], c.random_key, first + i);
      }
      const StepTensor& tensor = args_.tensors[index];
      convert_floats<V>(block.p, count, static_cast<T*>(tensor.parameter.data) + first);
      for (int j = 0; j < kMoments; ++j) store_moment(tensor, j, first, count, block.moments[j]);
    });
  }

 private:
  static CodeSearch<V> search_of(const OptimizerStep& args, const Buffer& map) {
    int64_t values = 0;
    for (int64_t i = 0; i < args.tensor_count; ++i) values += args.tensors[i].count;
    return {static_cast<const float*>(map.data), values};
  }

  // Sums are kept by chunk, so that they do not depend on the number of threads.
  void clip(Context& context) const {
    auto* squares = allocate<Squares>(context, first_chunks_[args_.tensor_count]);
    for_each_block(context, [&](int64_t index, int64_t chunk, int64_t first, int64_t count, Block& block) {
      const Coefficients c = coefficients_[index];
      for (int64_t i = 0; i < kStateBlock; ++i) {
        float moments[kMoments];
        BNB_UNROLL for (int j = 0; j < kMoments; ++j) moments[j] = block.moments[j][i];
        block.g[i] = clipped_direction<kRule, kQuantized>(c, block.p[i], block.g[i], moments);
      }
      for (int64_t i = count; i < kStateBlock; ++i) block.g[i] = 0;
      typename V::Floats sums[4] = {};
      for (int64_t i = 0; i < kStateBlock; i += V::kLanes) {
        sums[0] = V::mul_add(V::load(block.p + i), V::load(block.p + i), sums[0]);
        sums[1] = V::mul_add(V::load(block.g + i), V::load(block.g + i), sums[1]);
      }
      const Squares before = first % kChunk == 0 ? Squares{} : squares[chunk];
      float totals[4] = {before.parameter, before.direction};
      V::add_sums(sums, totals);
      squares[chunk] = {totals[0], totals[1]};
    });
    for (int64_t i = 0; i < args_.tensor_count; ++i) {
      double parameter = 0;
      double direction = 0;
      for (int64_t chunk = first_chunks_[i]; chunk < first_chunks_[i + 1]; ++chunk) {
        parameter += squares[chunk].parameter;
        direction += squares[chunk].direction;
      }
      coefficients_[i].lr *= clipping_factor(args_.settings.max_unorm, float(parameter), float(direction));
    }
  }

  // A short last block is padded with zeros.
  template <class Body>
  void for_each_block(Context& context, const Body& body) const {
    parallel_for(context, first_chunks_[args_.tensor_count], 2, [&](int64_t begin, int64_t end) {
      int64_t index = 0;
      Block block;
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        while (first_chunks_[index + 1] <= chunk) ++index;
        const StepTensor& tensor = args_.tensors[index];
        const int64_t start = (chunk - first_chunks_[index]) * kChunk;
        for (int64_t first = start; first < lesser(start + kChunk, tensor.count); first += kStateBlock) {
          const int64_t count = lesser(kStateBlock, tensor.count - first);
          if (count < kStateBlock) block = {};
          prefetch_after(tensor, first);
          convert_floats<V>(static_cast<const T*>(tensor.parameter.data) + first, count, block.p);
          convert_floats<V>(static_cast<const T*>(tensor.grad.data) + first, count, block.g);
          for (int j = 0; j < kMoments; ++j) load_moment(tensor, j, first, count, block.moments[j]);
          body(index, chunk, first, count, block);
        }
      }
    });
  }

  // The arithmetic comes in bursts between the loads, which the processor's own prefetching does not bridge.
  static BNB_INLINE void prefetch_after(const StepTensor& tensor, int64_t first) {
    using State = std::conditional_t<kQuantized, uint8_t, float>;
    const auto fetch = []<class E>(const E* block) {
      BNB_UNROLL for (int64_t i = 0; i < kStateBlock * int64_t{sizeof(E)}; i += 64)
          V::prefetch(block, int64_t{sizeof(E)} * 2 * kStateBlock + i);
    };
    fetch(static_cast<const T*>(tensor.parameter.data) + first);
    fetch(static_cast<const T*>(tensor.grad.data) + first);
    for (int j = 0; j < kMoments; ++j) fetch(state_at<State>(tensor, j, first));
  }

  template <class State>
  static State* state_at(const StepTensor& tensor, int moment, int64_t first) {
    const Buffer& state = is_state2(kRule, moment) ? tensor.state2 : tensor.state1;
    return static_cast<State*>(state.data) + moment_start(kRule, moment, tensor.count) + first;
  }

  static float& absmax_at(const StepTensor& tensor, int moment, int64_t first) {
    const Buffer& absmax = is_state2(kRule, moment) ? tensor.absmax2 : tensor.absmax1;
    const int64_t start = moment_start(kRule, moment, ceil_div(tensor.count, kStateBlock));
    return static_cast<float*>(absmax.data)[start + first / kStateBlock];
  }

  const float* map_of(int moment) const {
    return static_cast<const float*>(is_state2(kRule, moment) ? args_.map2.data : args_.map1.data);
  }

  void load_moment(const StepTensor& tensor, int moment, int64_t first, int64_t count, float* to) const {
    if constexpr (kQuantized) {
      decode_bytes<V>(state_at<uint8_t>(tensor, moment, first), map_of(moment), absmax_at(tensor, moment, first), count,
                      to);
    } else {
      convert_floats<V>(state_at<float>(tensor, moment, first), count, to);
    }
  }

  void store_moment(const StepTensor& tensor, int moment, int64_t first, int64_t count, float* values) const {
    if constexpr (kQuantized) {
      auto magnitudes = V::zeros();
      for (int64_t i = 0; i < kStateBlock; i += V::kLanes)
        magnitudes = V::max_magnitude(magnitudes, V::load(values + i));
      const float absmax = absmax_at(tensor, moment, first) = V::largest(magnitudes);
      const float reciprocal = block_reciprocal(absmax, true);
      const float least_negative = map_of(0)[kLeastNegativeCode];
      if (is_state2(kRule, moment)) {
        for (int64_t i = 0; i < kStateBlock; ++i) values[i] *= reciprocal;
      } else {
        for (int64_t i = 0; i < kStateBlock; ++i) values[i] = state_to_encode(values[i], reciprocal, least_negative);
      }

      uint8_t ragged[kStateBlock];
      uint8_t* codes = count == kStateBlock ? state_at<uint8_t>(tensor, moment, first) : ragged;
      searches_[is_state2(kRule, moment) ? 1 : 0].rank_all(values, kStateBlock, codes, absmax < 0x1p126F);
      if (count < kStateBlock) memcpy(state_at<uint8_t>(tensor, moment, first), ragged, count);
    } else {
      convert_floats<V>(values, count, state_at<float>(tensor, moment, first));
    }
  }

  const OptimizerStep& args_;
  int64_t* first_chunks_;
  Coefficients* coefficients_;
  CodeSearch<V> searches_[2];
};

template <class V>
void optimizer_step(Context& context, const OptimizerStep& args) {
  with_dtype(args.dtype, [&]<class T>(T) {
    with_rule(args.rule, [&]<Rule kRule>() {
      if (args.quantized) return Stepper<V, T, kRule, true>(context, args).run(context);
      Stepper<V, T, kRule, false>(context, args).run(context);
    });
  });
}

}  // namespace
}  // namespace bnb::cpu
