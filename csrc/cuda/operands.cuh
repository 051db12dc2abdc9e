// What the products that decode into registers are given, and where they find each row's part of it.
#pragma once

#include "cuda/copy_rows.h"
#include "cuda/launch.cuh"
#include "cuda/product_4bit.h"
#include "cuda/strands.h"
#include "cuda/vectors.cuh"

namespace bnb::cuda {

// What a kernel is compiled for. Deciding these at run time doubles the instructions of its inner loop.
template <class Element_, bool kNested_, bool kHalved_>
struct Format {
  using Element = Element_;
  static constexpr int kBits = 4;
  static constexpr bool kNested = kNested_;
  static constexpr bool kHalved = kHalved_;   // the two halves of 64 weights may differ in scale
  static constexpr bool kStranded = kHalved;  // k may be anything
};

// int8 codes, each row of which is one block. Only the wgmma product takes them.
template <class Element_>
struct FormatInt8 : Format<Element_, false, false> {
  static constexpr int kBits = 8;
};

template <class Body>
void with_format(const Grouped& args, const WeightInt8& /*weight*/, const Body& body) {
  with_16bit_dtype(args.dtype, [&]<class T>(T) { body(FormatInt8<T>{}); });
}

template <class Body>
void with_format(const Grouped& args, const Weight4& weight, const Body& body) {
  const bool nested = weight.scales.nested_map.data != nullptr;
  const bool halved = weight.scales.block_shift == 5 || args.k % 64 != 0;
  with_16bit_dtype(args.dtype, [&]<class T>(T) {
    if (nested) return halved ? body(Format<T, true, true>{}) : body(Format<T, true, false>{});
    return halved ? body(Format<T, false, true>{}) : body(Format<T, false, false>{});
  });
}

template <class T>
struct Operands {
  const uint8_t* packed;
  ScaleView scales;
  const T* input;
  const T* bias;
  T* output;
  int m;
  int n;  // of all the experts
  int k;
  uint32_t groups = 1;  // of 32 weights in a row, rounded down
  int group_shift = 0;  // from a group's index in the flat weight to its block's
  T values[16] = {};
  Strands strands;
  uint32_t input_rows = 0;  // of one copy
  uint32_t input_pitch = 0;
  // A last group that is not whole is read from a copy that is.
  uint32_t cut_group = ~0U;
  const uint4* cut_group_copy = nullptr;

  Operands(Context& context, const Grouped& args, const Weight4& weight)
      : Operands(args, weight.packed, view_of(weight.scales)) {
    groups = k / 32;
    strands = Strands::of(k);
    group_shift = scales.block_shift - 5;
    for (int i = 0; i < 16; ++i) values[i] = T(weight.codebook->values[i]);
    if (strands.input_copies() > 1) shift_input(context);
  }
  Operands(Context& /*context*/, const Grouped& args, const WeightInt8& weight)
      : Operands(args, weight.codes, {weight.absmax.data}) {}

  // For the mma.sync products, which read whole groups.
  void copy_cut_group(Context& context) {
    const int64_t weights = int64_t{n} * k;
    if (weights % 32 == 0) return;
    cut_group = uint32_t(weights / 32);
    const Buffer rest{const_cast<uint8_t*>(packed) + weights / 32 * 16};
    cut_group_copy = static_cast<uint4*>(padded_copy(context, {rest, 1, ceil_div(weights % 32, 2), {}, 1, 16}).data);
  }

  __device__ __forceinline__ float bias_at(int feature) const { return bias != nullptr ? float(bias[feature]) : 0.0F; }

 private:
  Operands(const Grouped& args, const Buffer& codes, const ScaleView& scales)
      : packed(static_cast<const uint8_t*>(codes.data)),
        scales(scales),
        input(static_cast<const T*>(args.input.data)),
        bias(static_cast<const T*>(args.bias.data)),
        output(static_cast<T*>(args.output.data)),
        m(int(args.m)),
        n(int(args.experts * args.n)),
        k(int(args.k)),
        input_rows(uint32_t(args.m / args.fan)),
        input_pitch(k) {}

  // Rows that lead by other than multiples of 8 read shifted copies of the input.
  void shift_input(Context& context) {
    input_pitch = uint32_t(round_up(k + 7, 8));
    const CopyRows padding{{const_cast<T*>(input)}, input_rows, 2 * k, {}, input_rows, 2 * input_pitch};
    input = static_cast<const T*>(padded_copy(context, padding, strands.input_copies(), 64 >> strands.shift).data);
  }
};

template <class F>
__device__ __forceinline__ Strands strands_of(const Operands<typename F::Element>& operands) {
  return F::kStranded ? operands.strands : Strands{};
}

// The index in the flat weight of a row's `group`th group. Past the row's end it is the last one's.
template <class F>
__device__ __forceinline__ uint32_t flat_group(const Operands<typename F::Element>& operands, uint32_t row,
                                               uint32_t group) {
  if constexpr (!F::kStranded) return row * operands.groups + min(group, operands.groups - 1);
  const uint64_t start = uint64_t{row} * uint32_t(operands.k);
  return min(uint32_t(start / 32) + group, uint32_t((start + uint32_t(operands.k - 1)) / 32));
}

// Where the input starts for the strand of one weight row. The column is a multiple of 8, and may be negative.
struct InputOrigin {
  uint32_t row;
  int column;
};

template <class F>
__device__ __forceinline__ InputOrigin input_origin(const Operands<typename F::Element>& operands, uint32_t feature) {
  if constexpr (!F::kStranded) return {0, 0};
  const int lead = feature * operands.k % 32;
  return {operands.strands.copy_for(lead) * operands.input_rows, -(lead & ~7)};
}

// The tiles of all strands together cover a stretch of the weight. This is the first row of one tile's share of it.
template <class F>
__device__ __forceinline__ uint32_t share_to_prefetch(const Operands<typename F::Element>& operands, uint32_t first_row,
                                                      uint32_t rows) {
  if constexpr (!F::kStranded) return first_row;
  return min(first_row + (first_row & (operands.strands.count() - 1)) * (rows - 1), operands.n - 1);
}

// Starts the scales of a tile on their way to L2. For one thread.
template <class F>
__device__ __forceinline__ void prefetch_scales(const Operands<typename F::Element>& operands, uint32_t first_row,
                                                uint32_t rows) {
  const ScaleView& scales = operands.scales;
  first_row = share_to_prefetch<F>(operands, first_row, rows);
  const uint32_t first = flat_group<F>(operands, first_row, 0) >> operands.group_shift;
  const uint32_t count = min(rows, operands.n - first_row) * operands.groups >> operands.group_shift;
  constexpr uint32_t kSize = F::kNested ? 1 : 4;
  prefetch_to_l2(static_cast<const uint8_t*>(scales.absmax) + uint64_t{first} * kSize, count * kSize);
  if constexpr (F::kNested) {
    prefetch_to_l2(scales.nested_absmax + (first >> kNestedShift4bit), (count >> kNestedShift4bit) * 4);
    prefetch_to_l2(scales.nested_map, 1024);
    prefetch_to_l2(scales.offset, 4);
  }
}

}  // namespace bnb::cuda
