// Floats to 4-bit and 8-bit codes in one pass: a thread block holds whole blocks in its registers.
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"
#include "format/nearest.h"

namespace bnb::cuda {
namespace {

constexpr int kWidth = 8;   // consecutive elements of a thread
constexpr int kChunks = 4;  // such runs in a thread; a warp's chunk is 2^8 elements
constexpr int kWarps = 4;
constexpr int kSpan = kWidth * kChunks * 32 * kWarps;
static_assert(kSpan == 1 << kMaxBlockShift);

using Values = Vector<float, kWidth>;

// [-1, 1] falls into 31 buckets, narrow enough that one comparison settles a code. Each lane keeps one.
struct Buckets {
  static constexpr float kPerUnit = 15;
  float cuts[32];
  uint8_t codes[32];  // the code up to the cut, plus 16 times the code above it

  explicit Buckets(const Codebook4& codebook) : cuts{}, codes{} {
    for (int bucket = 0, last = 0; bucket < 32; ++bucket) {
      const float top = (float(bucket) - 15.5F) / kPerUnit + 1e-4F;
      while (last < 14 && codebook.cuts[last + 1] < top) ++last;
      cuts[bucket] = codebook.cuts[last];
      codes[bucket] = uint8_t(codebook.code_of_rank[last] | codebook.code_of_rank[last + 1] << 4);
    }
  }
};

// FP4's cuts crowd around zero, so it looks up the magnitude and adds the sign.
template <bool kSignBit>
struct Encode4 {
  using Setup = Buckets;
  static constexpr int kBits = 4;
  float cut;
  uint32_t codes;

  __device__ explicit Encode4(const Buckets& buckets)
      : cut(buckets.cuts[threadIdx.x % 32]), codes(buckets.codes[threadIdx.x % 32]) {}

  __device__ __forceinline__ Vector<uint32_t, 1> operator()(const Values& values) const {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float value = kSignBit ? fabsf(values[i]) : values[i];
      const int bucket = __float_as_int(fmaf(value, Buckets::kPerUnit, 0x1.8p23F + 16));  // in the low bits
      const uint32_t both = __shfl_sync(kAllLanes, codes, bucket);
      uint32_t code = value > __shfl_sync(kAllLanes, cut, bucket) ? both >> 4 : both & 15;
      if (kSignBit && values[i] < 0) code |= 8;
      word += code << 4 * (i ^ 1);
    }
    return {word};
  }
};

struct Encode8 {
  using Setup = const float*;
  static constexpr int kBits = 8;
  const float* nodes;

  __device__ explicit Encode8(const float* map) {
    __shared__ float tree[256];
    for (int node = 1 + threadIdx.x; node < 256; node += blockDim.x) tree[node] = map_cut(map, cut_at_node(node, 8));
    __syncthreads();
    nodes = tree;
  }

  __device__ __forceinline__ Vector<uint32_t, 2> operator()(const Values& values) const {
    Vector<uint32_t, 2> words{};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      uint32_t node = 1;
#pragma unroll
      for (int level = 0; level < 8; ++level) node = 2 * node + (values[i] > nodes[node] ? 1 : 0);
      words[i / 4] += (node - 256) << 8 * (i % 4);
    }
    return words;
  }
};

// Turns each chunk's largest magnitude into that of the block it lies in.
__device__ __forceinline__ void spread_over_blocks(uint32_t (&largest)[kChunks], int block_shift) {
#pragma unroll
  for (int step = 0; step < 5; ++step) {
    if (block_shift <= step + 3) break;
#pragma unroll
    for (uint32_t& value : largest) value = max(value, __shfl_xor_sync(kAllLanes, value, 1 << step));
  }
  if (block_shift <= 8) return;
  uint32_t low = max(largest[0], largest[1]);
  uint32_t high = max(largest[2], largest[3]);
  if (block_shift > 9) low = high = max(low, high);
  if (block_shift > 10) {
    __shared__ uint32_t of_warp[kWarps];
    const unsigned warp = threadIdx.x / 32;
    if (threadIdx.x % 32 == 0) of_warp[warp] = low;
    __syncthreads();
    low = max(low, of_warp[warp ^ 1]);
    if (block_shift > 11) low = max(low, max(of_warp[warp ^ 2], of_warp[warp ^ 3]));
    high = low;
  }
  largest[0] = largest[1] = low;
  largest[2] = largest[3] = high;
}

template <class T, class Encode>
__global__ void __launch_bounds__(kWarps * 32)
    quantize_kernel(Quantize args, bool aligned, const __grid_constant__ typename Encode::Setup setup) {
  const int64_t start = int64_t{blockIdx.x} * kSpan;
  const int count = int(lesser(kSpan, args.count - start));
  const bool whole = aligned && count == kSpan;
  const int first = threadIdx.x / 32 * (kChunks * 256) + threadIdx.x % 32 * kWidth;
  const T* input = static_cast<const T*>(args.input.data) + start;

  Values values[kChunks];
  if (whole && args.offset.data == nullptr) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) values[chunk] = load_floats<kWidth>(input + first + chunk * 256);
  } else {
    const float offset = args.offset.data != nullptr ? *static_cast<const float*>(args.offset.data) : 0.0F;
#pragma unroll
    for (int i = 0; i < kChunks * kWidth; ++i) {
      const int element = first + i / kWidth * 256 + i % kWidth;
      values[i / kWidth][i % kWidth] = element < count ? float(input[element]) - offset : 0.0F;
    }
  }
  const Encode encode(setup);

  uint32_t largest[kChunks] = {};
#pragma unroll
  for (int i = 0; i < kChunks * kWidth; ++i) {
    largest[i / kWidth] = max(largest[i / kWidth], magnitude_bits(values[i / kWidth][i % kWidth]));
  }
  spread_over_blocks(largest, args.block_shift);

#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int element = first + chunk * 256;
    const float absmax = float_of(largest[chunk]);
    if (element < count && element % (1 << args.block_shift) == 0) {
      static_cast<float*>(args.absmax.data)[(start + element) >> args.block_shift] = absmax;
    }
    const float reciprocal = block_reciprocal(absmax, args.exact_zeros);
#pragma unroll
    for (float& value : values[chunk].items) value = __fmul_rn(value, reciprocal);
    auto words = encode(values[chunk]);
    uint8_t* codes = static_cast<uint8_t*>(args.codes.data) + (start + element) / 8 * Encode::kBits;
    if (whole) {
      *reinterpret_cast<decltype(words)*>(codes) = words;
    } else {
#pragma unroll
      for (int byte = 0; byte < Encode::kBits; ++byte) {
        if (element + byte * 8 / Encode::kBits < count) codes[byte] = uint8_t(words[byte / 4] >> 8 * (byte % 4));
      }
    }
  }
}

template <class Encode>
void quantize(Context& context, const Quantize& args, const typename Encode::Setup& setup) {
  use_gpu(context.device);
  const bool aligned = is_aligned(args.input, 16) && is_aligned(args.codes, 8);
  with_dtype(args.dtype, [&]<class T>(T) {
    launch<quantize_kernel<T, Encode>>(context, {unsigned(ceil_div(args.count, kSpan)), kWarps * 32}, args, aligned,
                                       setup);
  });
}

}  // namespace

void quantize_4bit(Context& context, const Quantize& args, const Codebook4& codebook) {
  (codebook.sign_bit ? quantize<Encode4<true>> : quantize<Encode4<false>>)(context, args, Buckets(codebook));
}

void quantize_8bit(Context& context, const Quantize& args, Buffer map) {
  quantize<Encode8>(context, args, static_cast<const float*>(map.data));
}

}  // namespace bnb::cuda
