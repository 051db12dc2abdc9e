// What the kernels of LLM.int8's product share: their operands, and the workspace for the quantized input.
#pragma once

#include "cuda/product_codes.cuh"
#include "cuda/rows_int8.cuh"

namespace bnb::cuda {

// k is a multiple of 16. The input's padding is zeros, which meet whatever follows a row of the weight.
struct PitchedInt8 : ProductInt8 {
  int64_t weight_pitch;
};

template <class T>
struct Int8Operands {
  RowQuantizer<T> quantizer;
  Buffer codes;  // the quantized input, which starts the workspace
  const int8_t* weight;
  const float* weight_absmax;
  const T* bias;
  T* output;
  int m;
  int n;
  int k;
  int weight_pitch;

  Int8Operands(Context& context, const PitchedInt8& args, int quantizing_warps)
      : quantizer(args.input, args.m, args.k, args.threshold, quantizing_warps),
        weight(static_cast<const int8_t*>(args.weight.data)),
        weight_absmax(static_cast<const float*>(args.absmax.data)),
        bias(static_cast<const T*>(args.bias.data)),
        output(static_cast<T*>(args.output.data)),
        m(int(args.m)),
        n(int(args.n)),
        k(int(args.k)),
        weight_pitch(int(args.weight_pitch)) {
    // No size may depend on the data, so there is room for every column to be an outlier.
    const int64_t most_outliers = round_up(args.threshold > 0 ? args.k * kOutlierTerms<T> : 1, 64);
    codes = allocate_parts(context, [&](const auto& take) {
      QuantizedRows& to = quantizer.result;
      to.codes = static_cast<int8_t*>(take(args.m * args.k));
      to.absmax = static_cast<float*>(take(args.m * 4));
      to.outliers.count = static_cast<int*>(take(4));
      to.outliers.columns = static_cast<int*>(take(most_outliers * 4));
      to.outliers.values = static_cast<nv_bfloat16*>(take(args.m * most_outliers * 2));
      to.outliers.pitch = most_outliers;
      quantizer.place_scratch(take);
    });
  }

  __device__ __forceinline__ const QuantizedRows& input() const { return quantizer.result; }
  __device__ __forceinline__ const int8_t* weight_row(int feature) const {
    return weight + int64_t{min(feature, n - 1)} * weight_pitch;
  }
  __device__ __forceinline__ float row_step(int row) const { return int8_step(input().absmax[min(row, m - 1)]); }
  __device__ __forceinline__ float feature_step(int feature) const {
    return int8_step(weight_absmax[min(feature, n - 1)]);
  }
  __device__ __forceinline__ float bias_at(int feature) const {
    return bias != nullptr ? float(bias[min(feature, n - 1)]) : 0.0F;
  }
};

// Each thread block quantizes the input for itself, so it must be a few rows that fit in shared memory.
bool fits_resident_int8(const Gpu& gpu, const ProductInt8& args);
void product_int8_resident(Context& context, const Gpu& gpu, const PitchedInt8& args);

// The whole grid quantizes the input, and then multiplies. The weight's rows are aligned to 16 bytes.
void product_int8_wgmma(Context& context, const Gpu& gpu, const PitchedInt8& args);

}  // namespace bnb::cuda
