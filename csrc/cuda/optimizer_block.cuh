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
  bool aligned;  // a lane's elements load as whole vectors
};

struct StateMaps {
  float values[2][256];
  CodeSearch search[2];
};

// A tensor's arrays from one of its blocks on. Offsets from here fit 32 bits, which spares the loops much work.
template <class T, Rule kRule, bool kQuantized>
struct StateArrays {
  static constexpr int kMoments = moment_count(kRule);
  using State = std::conditional_t<kQuantized, uint8_t, float>;

  T* parameter;
  const T* grad;
  State* states[kMoments];
  float* absmax[kMoments];
  int64_t first;
  int count;

  __device__ __forceinline__ StateArrays(const StateTensor& tensor, int64_t first_block, int64_t end_block)
      : first(first_block * kStateBlock), count(int(lesser(end_block * kStateBlock, tensor.count) - first)) {
    parameter = static_cast<T*>(tensor.parameter) + first;
    grad = static_cast<const T*>(tensor.grad) + first;
#pragma unroll
    for (int j = 0; j < kMoments; ++j) {
      states[j] = static_cast<State*>(tensor.state[which(j)]) + moment_start(kRule, j, tensor.count) + first;
      absmax[j] = tensor.absmax[which(j)] + moment_start(kRule, j, ceil_div(tensor.count, kStateBlock)) + first_block;
    }
  }

  static constexpr __device__ int which(int moment) { return is_state2(kRule, moment) ? 1 : 0; }
};

// Unless kWhole, the block may be short or misaligned, and elements past its end are zeros.
template <class T, Rule kRule, bool kQuantized, bool kWhole>
class StateBlock {
  using Arrays = StateArrays<T, kRule, kQuantized>;
  using State = typename Arrays::State;
  static constexpr int kMoments = Arrays::kMoments;
  // A lane has runs of at most 16 bytes, so that a warp's accesses leave no gaps.
  static constexpr int kRun = !kWhole ? 1 : sizeof(T) == 4 || !kQuantized ? 4 : 8;

 public:
  Vector<float, 8> p;
  Vector<float, 8> g;
  float moments[8][kMoments];

  __device__ __forceinline__ StateBlock(const Arrays& arrays, uint32_t block, const StateMaps& maps)
      : arrays_(arrays), block_(block) {
    const Words<T> parameter = load(arrays.parameter);
    const Words<T> grad = load(arrays.grad);
    Words<State> states[kMoments];
    float absmax[kMoments];
#pragma unroll
    for (int j = 0; j < kMoments; ++j) {
      states[j] = load(arrays.states[j]);
      if constexpr (kQuantized) absmax[j] = arrays.absmax[j][block];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      p[i] = float_at<T>(parameter, i);
      g[i] = float_at<T>(grad, i);
#pragma unroll
      for (int j = 0; j < kMoments; ++j) {
        if constexpr (kQuantized) {
          // The dot product picks a byte and makes it an offset.
          const auto* map = reinterpret_cast<const uint8_t*>(maps.values[Arrays::which(j)]);
          const float value = *reinterpret_cast<const float*>(map + __dp4a(states[j][i / 4], 4U << 8 * (i % 4), 0U));
          moments[i][j] = has(i) ? value * absmax[j] : 0.0F;
        } else {
          moments[i][j] = float_of(states[j][i]);
        }
      }
    }
  }

  __device__ __forceinline__ uint32_t element(int i) const { return first() + offset(i); }
  __device__ __forceinline__ bool has(int i) const { return kWhole || offset(i) < arrays_.count - int(first()); }

  __device__ __forceinline__ void store(const StateMaps& maps, bool tabulated) const {
    Words<T> parameter;
    store_floats(reinterpret_cast<T*>(parameter.items), p);
    store(arrays_.parameter, parameter);
#pragma unroll
    for (int j = 0; j < kMoments; ++j) {
      Words<State> state;
      if constexpr (kQuantized) {
        state = encode(j, maps, tabulated);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) state[i] = bits_of(moments[i][j]);
      }
      store(arrays_.states[j], state);
    }
  }

 private:
  template <class E>
  using Words = Vector<uint32_t, 2 * sizeof(E)>;
  template <class E>
  using Run =
      std::conditional_t<kWhole, Vector<uint32_t, greater(kRun * sizeof(E) / 4, 1)>, Vector<uint8_t, sizeof(E)>>;

  // Kept apart, they let all of a lane's accesses to an array share one address register.
  __device__ __forceinline__ uint32_t first() const { return block_ * kStateBlock + threadIdx.x % 32 * kRun; }
  static constexpr __device__ int offset(int i) { return i / kRun * (32 * kRun) + i % kRun; }

  template <class E>
  __device__ __forceinline__ Words<E> load(const E* array) const {
    Vector<Run<E>, 8 / kRun> runs = {};
#pragma unroll
    for (int i = 0; i < 8; i += kRun) {
      if (has(i)) runs[i / kRun] = *reinterpret_cast<const Run<E>*>(array + first() + offset(i));
    }
    Words<E> words;
    memcpy(&words, &runs, sizeof(words));
    return words;
  }

  template <class E>
  __device__ __forceinline__ void store(E* array, const Words<E>& words) const {
    Vector<Run<E>, 8 / kRun> runs;
    memcpy(&runs, &words, sizeof(words));
#pragma unroll
    for (int i = 0; i < 8; i += kRun) {
      if (has(i)) *reinterpret_cast<Run<E>*>(array + first() + offset(i)) = runs[i / kRun];
    }
  }

  __device__ __forceinline__ Words<uint8_t> encode(int moment, const StateMaps& maps, bool tabulated) const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = max_magnitude(largest, moments[i][moment]);
    const float absmax = float_of(warp_max(largest));
    if (threadIdx.x % 32 == 0) arrays_.absmax[moment][block_] = absmax;
    const float reciprocal = block_reciprocal(absmax, true);
    const float least_negative = maps.values[0][kLeastNegativeCode];
    Vector<float, 8> units;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // state2 is never negative, and saying so shortens its search.
      const float value = moments[i][moment];
      units[i] =
          Arrays::which(moment) == 1 ? fabsf(value * reciprocal) : state_to_encode(value, reciprocal, least_negative);
    }
    return maps.search[Arrays::which(moment)].eight_codes(units, tabulated && absmax < 0x1p126F);
  }

  const Arrays& arrays_;
  uint32_t block_;
};

// Calls `body(block)` with each of a warp's blocks in turn.
template <int kWarps, class T, Rule kRule, bool kQuantized, class Body>
__device__ __forceinline__ void for_each_block(const StateArrays<T, kRule, kQuantized>& arrays, bool aligned,
                                               const StateMaps& maps, const Body& body) {
  const uint32_t whole = aligned ? arrays.count / kStateBlock : 0;
  uint32_t block = warp_index();
  // With 8-bit state the arithmetic takes as long as the memory does, so the next block starts for L2 meanwhile.
  // Each lane asks for one line: of the parameter, the gradient or a moment.
  const uint32_t lane = threadIdx.x % 32;
  const int array = lane < 16 ? lane / 8 : min(lane / 2 - 6, arrays.kMoments + 1);
  const uint32_t size = array < 2 ? sizeof(T) : 1;
  const void* start = array == 0 ? arrays.parameter : arrays.grad;
#pragma unroll
  for (int j = 0; j < arrays.kMoments; ++j) start = array == j + 2 ? arrays.states[j] : start;
  const uint8_t* line = static_cast<const uint8_t*>(start) + lane % (2 * size) * 128;
  const auto prefetch_next = [&] {
    if (kQuantized && block + kWarps < arrays.count / kStateBlock)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(line + uint64_t{block + kWarps} * (kStateBlock * size)));
  };
  for (; block < whole; block += kWarps) {
    prefetch_next();
    body(StateBlock<T, kRule, kQuantized, true>(arrays, block, maps));
  }
  for (; block * kStateBlock < arrays.count; block += kWarps) {
    prefetch_next();
    body(StateBlock<T, kRule, kQuantized, false>(arrays, block, maps));
  }
}

}  // namespace bnb::cuda
