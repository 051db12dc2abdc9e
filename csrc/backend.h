// The contract between the operators and a kernel library. Neither side sees the other's headers.
// Arguments arrive checked, contiguous and non-empty. A failure is thrown as std::runtime_error.
#pragma once

#include "format/codebook4.h"
#include "format/int8.h"
#include "format/optimizer.h"
#include "format/scales.h"

#ifdef _WIN32
#define BNB_EXPORT extern "C" __declspec(dllexport)
#else
#define BNB_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace bnb {

// Raise it with every change to this file.
constexpr int kBackendVersion = 7;

enum class DType : int32_t { f32, f16, bf16 };

static inline int64_t size_of(DType dtype) { return dtype == DType::f32 ? 4 : 2; }

struct Buffer {
  void* data;          // null for an absent optional
  const void* tensor;  // opaque; for APIs that bind tensors rather than addresses
};

// What torch lends to one call.
struct Context {
  int device;
  void* stream;
  int threads;
  // Uninitialised, aligned to 64 bytes or more, and valid for the work that this call queues.
  Buffer (*allocate)(Context& self, int64_t bytes);
  // Runs `body` over disjoint ranges that cover [0, count), each of `grain` or more.
  void (*parallel_for)(int64_t count, int64_t grain, void (*body)(const void*, int64_t, int64_t), const void* closure);
  // int32[m, n] = a[m, k] @ b[n, k].T through cuBLASLt. m is over 16; n and k are multiples of 8.
  Buffer (*int8_gemm)(Context& self, Buffer a, Buffer b, int64_t m, int64_t n, int64_t k);
  // Whether torch's fp32 GEMM on CUDA may use TF32.
  bool (*allows_tf32)();
};

struct Scales {
  Buffer absmax;
  Buffer nested_absmax;
  Buffer nested_map;
  Buffer offset;
  int block_shift;
  int nested_shift;
};

static inline ScaleView view_of(const Scales& scales) {
  return {scales.absmax.data,
          static_cast<const float*>(scales.nested_absmax.data),
          static_cast<const float*>(scales.nested_map.data),
          static_cast<const float*>(scales.offset.data),
          scales.block_shift,
          scales.nested_shift};
}

struct Weight4 {
  Buffer packed;
  Scales scales;
  const Codebook4* codebook;
};

// Floats to codes, with one absmax for each block.
struct Quantize {
  Buffer input;
  DType dtype;
  int64_t count;
  int block_shift;
  Buffer offset;     // optional float, subtracted from the input first
  bool exact_zeros;  // see block_reciprocal
  Buffer codes;      // aligned to 16 bytes
  Buffer absmax;
  bool search = false;  // for 4-bit codes: store the scale of least error, in place of the absmax
};

// The rows to read, where they are not simply all in order. The operator checks those that the host can read. A GPU
// must not read a row outside [0, limit): it asserts, or gives NaN.
struct Picks {
  Buffer rows;  // optional int64
  int64_t limit;
};

// Element (r, c) of the output is element `first + r * pitch + c` of the flat weight. With `picks`, picks[r] is
// used in place of r. The output is aligned to 16 bytes.
struct Dequantize4 {
  Weight4 weight;
  int64_t first;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  Picks picks;
  Buffer output;
  int64_t output_pitch;
  DType dtype;
  bool pads = false;  // zeros fill each row, which gemm_size padded; only for a route with a granule
};

struct Dequantize8 {
  Buffer codes;
  Buffer map;
  Scales scales;
  int64_t count;
  Buffer output;
  DType dtype;
};

// output[m, n] = input[m, k] @ weight[n, k].T + bias, or if transposed, input[m, n] @ weight + bias.
struct Product4 {
  Weight4 weight;
  int64_t m;
  int64_t n;
  int64_t k;
  bool transposed;
  DType dtype;
  Buffer input;  // aligned to 16 bytes
  Buffer bias;
  Buffer output;
  int64_t skipped_rows = 0;  // of the stored weight; always 0 for a backend that has grouped_4bit
};

constexpr int64_t kMaxExperts = 4096;

// Row r of the output is row r / fan of the input, times the r-th route's matrix of weight[experts, n, k]. It is zero
// if there is no such expert.
struct Grouped {
  int64_t experts;
  int64_t m;  // routes
  int64_t n;
  int64_t k;
  bool transposed;
  DType dtype;
  Buffer input;   // aligned to 16 bytes
  Buffer routes;  // int64
  int64_t fan;
  Buffer output;
  Buffer bias = {};  // only from as_grouped
};

// One expert, and no routes.
static inline Grouped as_grouped(const Product4& args) {
  return {1, args.m, args.n, args.k, args.transposed, args.dtype, args.input, {}, 1, args.output, args.bias};
}

// With one expert's sizes.
static inline Product4 product_of(const Grouped& args, const Weight4& weight) {
  return {weight, args.m, args.n, args.k, args.transposed, args.dtype, args.input, args.bias, args.output};
}

struct WeightInt8 {
  Buffer codes;
  Buffer absmax;
};

// A product is fused, or else the operator decodes the weight a panel at a time for torch's GEMM.
struct Route {
  bool fused;
  DType panel_dtype;
  int64_t panel_bytes;
  // The GEMM needs sizes that are multiples of this. Over 1, the panels have the input's dtype.
  int64_t granule = 1;
};

// Gives a matrix of bytes other sizes, by cutting it or padding it with zeros. The output is aligned to 16 bytes.
struct CopyRows {
  Buffer input;
  int64_t rows;
  int64_t pitch;
  Buffer output;
  int64_t output_rows;
  int64_t output_pitch;
};

// A matrix to int8 codes and one absmax a row, or a column. Outliers count for no absmax, and get code 0. By rows, so
// do their whole columns.
struct QuantizeInt8 {
  Buffer input;
  DType dtype;
  int64_t rows;
  int64_t columns;
  float threshold;
  Buffer codes;
  Buffer absmax;
  Buffer outlier_columns = {};  // a bool for each column; only by rows
};

struct DequantizeRows {
  Buffer codes;
  Buffer absmax;
  int64_t rows;
  int64_t columns;
  Buffer output;
  DType dtype;
  Picks picks = {};
};

// sums[m, n] = input[m, k] @ weight[n, k].T, from int8 to int32.
struct MatmulInt8 {
  Buffer input;
  Buffer weight;
  int64_t m;
  int64_t n;
  int64_t k;
  Buffer sums;
};

// The int32 product of two matrices of codes, to floats. Each has an absmax for a row or a column of it.
struct DequantizeSums {
  Buffer sums;
  Buffer row_absmax;
  Buffer column_absmax;
  Buffer bias;  // optional float
  int64_t rows;
  int64_t columns;
  Buffer output;
  DType dtype;
};

// output[m, n] = input[m, k] @ weight[n, k].T + bias, with the input quantized but for its outlier columns.
struct ProductInt8 {
  Buffer weight;
  Buffer absmax;
  int64_t m;
  int64_t n;
  int64_t k;
  float threshold;
  DType dtype;
  Buffer input;  // aligned to 16 bytes
  Buffer bias;
  Buffer output;
};

// A parameter and its state. AdEMAMix has both first moments in state1, one after the other, and so in absmax1.
struct StepTensor {
  Buffer parameter;
  Buffer grad;
  Buffer state1;
  Buffer state2;
  Buffer absmax1;
  Buffer absmax2;
  Buffer step;  // int64: the steps taken so far, which the backend then raises; absent if the step has a number
  int64_t count;
  uint32_t stream;  // of random numbers
};

// One step for parameters of one dtype and one state width.
struct OptimizerStep {
  Rule rule;
  Settings settings;
  Buffer lr;  // optional float, in place of the settings' own
  DType dtype;
  bool quantized;
  Buffer map1;
  Buffer map2;
  const StepTensor* tensors;
  int64_t tensor_count;
  int64_t number = 0;  // from 1, or 0 if each tensor has a count
};

// Memory that the device may page out to the host. A backend without it leaves these null.
struct Paging {
  void* (*allocate)(int device, int64_t bytes);  // null if this device cannot page
  void (*free)(void* data);
  void (*prefetch)(Context&, Buffer data, int64_t bytes, bool to_host);
};

struct Backend {
  int version;
  // The hardware levels that kernels exist for, lowest first, separated by spaces.
  const char* levels;
  const char* architectures;  // of the GPUs that it was compiled for; otherwise empty
  // Keeps every later call at or below a level, given by its position in `levels`.
  void (*cap)(int level);
  int (*level)(int device);

  void (*quantize_4bit)(Context&, const Quantize&, const Codebook4&);
  void (*quantize_8bit)(Context&, const Quantize&, Buffer map);
  void (*dequantize_4bit)(Context&, const Dequantize4&);
  void (*dequantize_8bit)(Context&, const Dequantize8&);
  Route (*route_4bit)(Context&, const Product4&);
  void (*product_4bit)(Context&, const Product4&);
  // Both are null where the host can read the routes without waiting. The operator then multiplies expert by expert.
  void (*grouped_4bit)(Context&, const Grouped&, const Weight4&);
  void (*grouped_int8)(Context&, const Grouped&, const WeightInt8&);  // which leaves the input unquantized
  void (*quantize_rows)(Context&, const QuantizeInt8&);
  void (*quantize_columns)(Context&, const QuantizeInt8&);
  void (*dequantize_rows)(Context&, const DequantizeRows&);
  // It may be null, or return false, which leaves the product to torch.
  bool (*matmul_int8)(Context&, const MatmulInt8&);
  void (*dequantize_sums)(Context&, const DequantizeSums&);
  void (*product_int8)(Context&, const ProductInt8&);
  void (*optimizer_step)(Context&, const OptimizerStep&);
  void (*copy_rows)(Context&, const CopyRows&);  // may be null if no route has a granule
  DType (*gemm_dtype)(DType);  // in which torch's GEMM is fastest for such operands; null if that is always their own
  Paging paging;
};

}  // namespace bnb

// The one symbol that a kernel library exports.
BNB_EXPORT const bnb::Backend* bnb_backend();
