// The two formats of a stack of experts, behind one interface. Rows count through the whole stack.
#pragma once

#include "backend.h"
#include "cuda/vectors.cuh"

namespace bnb::cuda {

class Stored4 {
 public:
  struct Table {
    float values[16];
  };
  // 32 weights, from a column that is a multiple of 32 as k is. Empty, it decodes to zeros.
  struct Group {
    Vector<uint32_t, 4> codes;
    float scale;

    __device__ __forceinline__ float at(const Table& table, int i) const {
      return table.values[codes[i / 8] >> 4 * (i % 8 ^ 1) & 15] * scale;
    }
  };

  Stored4(const Weight4& weight, int64_t k)
      : packed_(static_cast<const uint8_t*>(weight.packed.data)),
        scales_(view_of(weight.scales)),
        codebook_(*weight.codebook),
        k_(k) {}

  // For a whole thread block, before a barrier.
  __device__ __forceinline__ void fill(Table& table) const {
    if (threadIdx.x < 16) table.values[threadIdx.x] = codebook_.values[threadIdx.x];
  }

  __device__ __forceinline__ Group group(int64_t row, int64_t column) const {
    const int64_t element = row * k_ + column;
    return {reinterpret_cast<const Vector<uint32_t, 4>*>(packed_)[element / 32],
            block_scale(scales_, element >> scales_.block_shift)};
  }

  __device__ __forceinline__ float at(const Table& table, int64_t row, int64_t column) const {
    const int64_t element = row * k_ + column;
    return table.values[code_in_byte(packed_[element / 2], element)] *
           block_scale(scales_, element >> scales_.block_shift);
  }

 private:
  const uint8_t* packed_;
  ScaleView scales_;
  Codebook4 codebook_;
  int64_t k_;
};

class StoredInt8 {
 public:
  struct Table {};
  struct Group {
    Vector<uint32_t, 8> codes;
    float absmax;

    // A byte in a float's mantissa is an exact conversion, at several times the converter's rate.
    __device__ __forceinline__ float at(const Table& /*table*/, int i) const {
      const float shifted = float_of(__byte_perm(codes[i / 4] ^ 0x80808080U, 0x4b000000U, 0x7650 + i % 4));
      return (shifted - (0x1p23F + 128)) * int8_step(absmax);
    }
  };

  StoredInt8(const WeightInt8& weight, int64_t k)
      : codes_(static_cast<const int8_t*>(weight.codes.data)),
        absmax_(static_cast<const float*>(weight.absmax.data)),
        k_(k) {}

  __device__ __forceinline__ void fill(Table& /*table*/) const {}

  __device__ __forceinline__ Group group(int64_t row, int64_t column) const {
    return {*reinterpret_cast<const Vector<uint32_t, 8>*>(codes_ + row * k_ + column), absmax_[row]};
  }

  __device__ __forceinline__ float at(const Table& /*table*/, int64_t row, int64_t column) const {
    return float(codes_[row * k_ + column]) * int8_step(absmax_[row]);
  }

 private:
  const int8_t* codes_;
  const float* absmax_;
  int64_t k_;
};

inline Stored4 stored(const Weight4& weight, int64_t k) { return {weight, k}; }
inline StoredInt8 stored(const WeightInt8& weight, int64_t k) { return {weight, k}; }

}  // namespace bnb::cuda
