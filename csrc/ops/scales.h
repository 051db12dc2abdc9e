// Block scales as tensors: checking stored ones, and nesting fresh ones.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <tuple>

#include "ops/call.h"

namespace bnb::ops {

// The last three are undefined for plain scales.
struct ScaleTensors {
  ScaleTensors(at::Tensor absmax, const OptionalTensor& nested_absmax, const OptionalTensor& nested_map,
               const OptionalTensor& offset)
      : absmax(std::move(absmax)),
        nested_absmax(or_undefined(nested_absmax)),
        nested_map(or_undefined(nested_map)),
        offset(or_undefined(offset)) {}

  at::Tensor absmax;
  at::Tensor nested_absmax;
  at::Tensor nested_map;
  at::Tensor offset;

  void check(const char* op, c10::Device device, const c10::SymInt& count, int block_shift, int nested_shift) const;
  // Makes the tensors contiguous, and points into them.
  Scales buffers(int block_shift, int nested_shift);
};

// Codes, absmax, nested absmax and offset. The last two are empty for plain scales.
using Quantized = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// The host logic of both quantizing operators. `encode` calls the backend to fill `codes`.
Quantized quantize(const char* op, const at::Tensor& input, const at::Tensor& codes, int block_shift,
                   const at::Tensor& nested_map, int nested_shift, c10::function_ref<void(Call&, Quantize&)> encode);

}  // namespace bnb::ops
