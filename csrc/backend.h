// The contract between the operators and a kernel library. Neither side sees the other's headers.
// Arguments arrive checked, contiguous and non-empty. A failure is thrown as std::runtime_error.
#pragma once

#include "format/codebook4.h"
#include "format/scales.h"

#ifdef _WIN32
#define BNB_EXPORT extern "C" __declspec(dllexport)
#else
#define BNB_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace bnb {

// Raise it with every change to this file.
constexpr int kBackendVersion = 1;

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
  Buffer codes;
  Buffer absmax;
};

// Element (r, c) of the output is element `first + r * pitch + c` of the flat weight.
struct Dequantize4 {
  Weight4 weight;
  int64_t first;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  Buffer output;
  DType dtype;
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
};

// A product is fused, or else the operator decodes the weight a panel at a time for torch's GEMM.
struct Route {
  bool fused;
  DType panel_dtype;
  int64_t panel_bytes;
};

struct Backend {
  int version;
  // The hardware levels that kernels exist for, lowest first, separated by spaces.
  const char* levels;
  // Keeps every later call at or below a level, given by its position in `levels`.
  void (*cap)(int level);
  int (*level)(int device);

  void (*quantize_4bit)(Context&, const Quantize&, const Codebook4&);
  void (*quantize_8bit)(Context&, const Quantize&, Buffer map);
  void (*dequantize_4bit)(Context&, const Dequantize4&);
  void (*dequantize_8bit)(Context&, const Dequantize8&);
  Route (*route_4bit)(Context&, const Product4&);
  void (*product_4bit)(Context&, const Product4&);
};

}  // namespace bnb

// The one symbol that a kernel library exports.
BNB_EXPORT const bnb::Backend* bnb_backend();
