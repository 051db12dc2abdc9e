// A 4-bit weight as the operators receive it.
#pragma once

#include <string_view>

#include "ops/scales.h"

namespace bnb::ops {

const Codebook4& checked_codebook(const char* op, std::string_view quant_type);

struct WeightTensors {
  at::Tensor packed;
  ScaleTensors scales;
  c10::SymIntArrayRef shape;
  int64_t blocksize;
  std::string_view quant_type;

  void check(const char* op, c10::Device device) const;
  // Makes the tensors contiguous, and points into them.
  Weight4 buffers(const char* op);
};

}  // namespace bnb::ops
