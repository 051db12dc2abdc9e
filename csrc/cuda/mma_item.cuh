// The unit of work of the mma.sync products: 16 weight rows by one step, from global memory to the tensor cores.
//
// A sum does not care about the order of k, so a lane loads consecutive weights and the activations that meet
// them, and neither is rearranged.
#pragma once

#include "cuda/decode_pairs.cuh"

namespace bnb::cuda {

template <class T>
__device__ __forceinline__ void mma_16x8x16(float4& d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define BNB_SUMS "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
#if __CUDA_ARCH__ >= 800
#define BNB_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : BNB_SUMS                                                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, half>) {
    BNB_MMA("f16");
  } else {
    BNB_MMA("bf16");
  }
#undef BNB_MMA
#else
  if constexpr (std::is_same_v<T, half>) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, "
          "%3};"
          : BNB_SUMS
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i == 0 ? b0 : b1));
    }
  } else {
    __trap();  // sm75 has no bf16 tensor cores, and is never routed here
  }
#endif
#undef BNB_SUMS
}

// A lane has one group of 32 weights from each half of a step.
__device__ __forceinline__ uint32_t group_of_lane(int step, int half) {
  return step * (kStep / 32) + half * 4 + threadIdx.x % 4;
}

// One item on its way from memory. Past the weight's edges the last row or group is read again.
template <class F>
struct PendingItem {
  using T = typename F::Element;
  Vector<uint32_t, 4> words[2][2];  // [half][row]
  PendingStepScales<F> scales;

  __device__ __forceinline__ void load(const Operands<T>& operands, int first_feature, int step) {
    const int shift = strands_of<F>(operands).shift;
    const uint32_t feature = first_feature + (threadIdx.x % 32 / 4 << shift);
    const uint32_t rows[2] = {min(feature, operands.n - 1), min(feature + (8 << shift), operands.n - 1)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t group = flat_group<F>(operands, rows[i / 2], group_of_lane(step, i % 2));
      const bool cut = F::kStranded && group == operands.cut_group;
      words[i % 2][i / 2] =
          load_once(cut ? operands.cut_group_copy : reinterpret_cast<const uint4*>(operands.packed) + group);
    }
    scales.load(operands, rows, step);
  }
};

// The activations that meet one half of a step. `row` counts from the start of the input.
template <class F>
__device__ __forceinline__ void load_half_step(const Operands<typename F::Element>& operands, const InputOrigin& origin,
                                               uint32_t row, int step, int half, uint4 (&x)[4]) {
  const auto* input = reinterpret_cast<const uint4*>(operands.input);
  if constexpr (F::kStranded) {
    const uint32_t units = operands.input_pitch / 8;
    const int first = 4 * group_of_lane(step, half) + origin.column / 8;
    const uint4* from = input + uint64_t{origin.row + row} * units + first;
#pragma unroll
    for (int word = 0; word < 4; ++word) x[word] = uint32_t(first + word) < units ? from[word] : uint4{};
  } else {
    const uint4* from = input + 4 * uint64_t{flat_group<F>(operands, row, group_of_lane(step, half))};
#pragma unroll
    for (int word = 0; word < 4; ++word) x[word] = from[word];
  }
}

// `after_half(half)` may load the activations of a later step.
template <class F, int kRowTiles, class AfterHalf, class T = typename F::Element>
__device__ __forceinline__ void multiply_item(const Operands<T>& operands, const PairDecoder<T>& decode,
                                              const PendingItem<F>& item, const StepScales<F>& scales, int step,
                                              const uint4 (&x)[2][kRowTiles][4], float4 (&sums)[kRowTiles],
                                              const AfterHalf& after_half) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t scale = scales.of_group(group_of_lane(0, half));
    if (!F::kStranded && group_of_lane(step, half) >= operands.groups) scale = 0;
#pragma unroll
    for (int byte = 0; byte < 16; byte += 2) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i] = decode(item.words[half][i % 2][byte / 4], decode.selector(byte % 4 + i / 2),
                      of_row(as_pair<T>(scale), i % 2));
      }
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const uint4& b = x[half][r][byte / 4];
        mma_16x8x16<T>(sums[r], a, byte % 4 == 0 ? b.x : b.z, byte % 4 == 0 ? b.y : b.w);
      }
    }
    after_half(half);
  }
}

}  // namespace bnb::cuda
