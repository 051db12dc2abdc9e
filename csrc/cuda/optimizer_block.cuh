// One warp's block of 256 elements of a parameter and its state, between memory and registers.
#pragma once

#include "cuda/code_search.cuh"
#include "cuda/launch.cuh"

namespace bnb::cuda {

struct StateTensor {
  void* parameter;
  const void* grad;
  void* state[2];
  float* absmax[2];
  int64_t* step;
  int64_t count;
  uint32_t stream;
  bool aligned;  // every lane's 8 elements load as whole vectors
};

struct StateMaps {
  float values[2][256];
  CodeSearch search[2];
};

template <class T, Rule kRule, bool kQuantized>
class StateBlock {
  static constexpr int kMoments = moment_count(kRule);
  using State = std::conditional_t<kQuantized, uint8_t, float>;
  using Values = Vector<float, 8>;

 public:
  Values p;
  Values g;
  float moments[8][kMoments];

  // Elements past the tensor's end are zeros.
  __device__ __forceinline__ StateBlock(const StateTensor& tensor, int64_t block, const StateMaps& maps)
      : tensor_(tensor), block_(block), first_(block * kStateBlock + threadIdx.x % 32 * 8) {
    Words<T> parameter;
    Words<T> grad;
    Words<State> states[kMoments];
    float absmax[kMoments];
    const auto load_all = [&](const auto& load) {
      parameter = load(static_cast<const T*>(tensor.parameter) + first_);
      grad = load(static_cast<const T*>(tensor.grad) + first_);
#pragma unroll
      for (int j = 0; j < kMoments; ++j) states[j] = load(state_of(j));
    };
#pragma unroll
    for (int j = 0; j < kMoments && kQuantized; ++j) absmax[j] = *absmax_of(j);
    whole_ = tensor.aligned && (block + 1) * kStateBlock <= tensor.count;
    if (whole_) {
      load_all([]<class E>(const E* from) { return *reinterpret_cast<const Words<E>*>(from); });
    } else {
      load_all([&]<class E>(const E* from) { return load_ragged<8>(from, inside()); });
    }

#pragma unroll
    for (int i = 0; i < 8; ++i) {
      p[i] = float(reinterpret_cast<const T*>(parameter.items)[i]);
      g[i] = float(reinterpret_cast<const T*>(grad.items)[i]);
#pragma unroll
      for (int j = 0; j < kMoments; ++j) {
        if constexpr (kQuantized) {
          moments[i][j] = maps.values[which(j)][states[j][i / 4] >> 8 * (i % 4) & 255] * absmax[j];
        } else {
          moments[i][j] = float_of(states[j][i]);
        }
      }
    }
    if (kQuantized && !whole_) {
#pragma unroll
      for (int i = 0; i < 8 * kMoments; ++i) {
        if (i / kMoments >= inside()) moments[i / kMoments][i % kMoments] = 0;
      }
    }
  }

  __device__ __forceinline__ int64_t first() const { return first_; }
  __device__ __forceinline__ int inside() const { return int(lesser(8, tensor_.count - first_)); }

  // Starts a later block, which must exist, on its way to L2.
  __device__ __forceinline__ void prefetch(int blocks_ahead) const {
    const int ahead = blocks_ahead * kStateBlock;
    if (first_ + ahead >= tensor_.count) return;
    const auto fetch = [](const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); };
    fetch(static_cast<const T*>(tensor_.parameter) + first_ + ahead);
    fetch(static_cast<const T*>(tensor_.grad) + first_ + ahead);
#pragma unroll
    for (int j = 0; j < kMoments; ++j) fetch(state_of(j) + ahead);
  }

  __device__ __forceinline__ void store(const StateMaps& maps, bool tabulated) const {
    Words<T> parameter;
    store_floats(reinterpret_cast<T*>(parameter.items), p);
    store_words(static_cast<T*>(tensor_.parameter) + first_, parameter);
#pragma unroll
    for (int j = 0; j < kMoments; ++j) {
      Words<State> state;
      if constexpr (kQuantized) {
        state = encode(j, maps, tabulated);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) state[i] = bits_of(moments[i][j]);
      }
      store_words(state_of(j), state);
    }
  }

 private:
  template <class E>
  using Words = Vector<uint32_t, 2 * sizeof(E)>;

  static constexpr __device__ int which(int moment) { return is_state2(kRule, moment) ? 1 : 0; }
  static constexpr __device__ int plane(int moment) { return is_state2(kRule, moment) ? 0 : moment; }

  __device__ __forceinline__ State* state_of(int moment) const {
    return static_cast<State*>(tensor_.state[which(moment)]) + plane(moment) * tensor_.count + first_;
  }
  __device__ __forceinline__ float* absmax_of(int moment) const {
    return tensor_.absmax[which(moment)] + plane(moment) * ceil_div(tensor_.count, kStateBlock) + block_;
  }

  __device__ __forceinline__ Words<uint8_t> encode(int moment, const StateMaps& maps, bool tabulated) const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = max(largest, magnitude_bits(moments[i][moment]));
    const float absmax = float_of(warp_max(largest));
    if (threadIdx.x % 32 == 0) *absmax_of(moment) = absmax;
    const float reciprocal = block_reciprocal(absmax, true);
    const float least_negative = maps.values[0][kLeastNegativeCode];
    Values units;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      units[i] = which(moment) == 1 ? moments[i][moment] * reciprocal
                                    : state_to_encode(moments[i][moment], reciprocal, least_negative);
    }
    const bool fast = tabulated && absmax < 0x1p126F;
    const CodeSearch& search = maps.search[which(moment)];
    return {search.four_codes(units.items, fast), search.four_codes(units.items + 4, fast)};
  }

  template <class E>
  __device__ __forceinline__ void store_words(E* to, const Words<E>& words) const {
    if (whole_) {
      *reinterpret_cast<Words<E>*>(to) = words;
    } else {
      store_ragged<8>(to, words, inside());
    }
  }

  const StateTensor& tensor_;
  int64_t block_;
  int64_t first_;
  bool whole_;
};

}  // namespace bnb::cuda
