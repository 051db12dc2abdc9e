// Floats to 4-bit and 8-bit codes in one pass: a thread block holds whole blocks in its registers.
#include "cuda/code_search.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"
#include "format/scale_search.h"

namespace bnb::cuda {
namespace {

constexpr int kWidth = 8;   // consecutive elements of a thread
constexpr int kChunks = 4;  // such runs in a thread; a warp's chunk is 2^8 elements
constexpr int kPerThread = kWidth * kChunks;
static_assert(kPerThread * 128 == 1 << kMaxBlockShift, "four warps hold the largest block");

using Values = Vector<float, kWidth>;

// [-1, 1] falls into 31 buckets, narrow enough that one comparison settles a code. Each lane keeps one.
struct Buckets {
  static constexpr float kPerUnit = 15;
  float cuts[32];
  uint8_t codes[32];  // the code up to the cut, plus 16 times the code above it
  float values[16];   // of each code

  explicit Buckets(const Codebook4& codebook) : cuts{}, codes{} {
    memcpy(values, codebook.values, sizeof(values));
    for (int bucket = 0, last = 0; bucket < 32; ++bucket) {
      const float top = (float(bucket) - 15.5F) / kPerUnit + 1e-4F;
      while (last < 14 && codebook.cuts[last + 1] < top) ++last;
      cuts[bucket] = codebook.cuts[last];
      codes[bucket] = uint8_t(codebook.code_of_rank[last] | codebook.code_of_rank[last + 1] << 4);
    }
  }
};

// FP4's cuts crowd around zero, so it looks up the magnitude and adds the sign.
template <bool kSignBit_, bool kSearches_>
struct Encode4 {
  using Setup = Buckets;
  static constexpr bool kSignBit = kSignBit_;
  static constexpr bool kSearches = kSearches_;
  static constexpr int kBits = 4;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 0;  // no limit: a thread block takes one span
  float cut;
  uint32_t codes;
  float value_of_lane;

  __device__ explicit Encode4(const Buckets& buckets)
      : cut(buckets.cuts[threadIdx.x % 32]),
        codes(buckets.codes[threadIdx.x % 32]),
        value_of_lane(buckets.values[threadIdx.x % 16]) {}

  __device__ __forceinline__ uint32_t code_of(float unit) const {
    float value = kSignBit ? fabsf(unit) : unit;
    if constexpr (kSearches) value = fminf(fmaxf(value, -1.0F), 1.0F);
    const int bucket = __float_as_int(fmaf(value, Buckets::kPerUnit, 0x1.8p23F + 16));  // in the low bits
    const uint32_t both = __shfl_sync(kAllLanes, codes, bucket);
    const uint32_t code = value > __shfl_sync(kAllLanes, cut, bucket) ? both >> 4 : both & 15;
    return kSignBit && unit < 0 ? code | 8 : code;
  }

  __device__ __forceinline__ float nearest(float unit) const {
    return __shfl_sync(kAllLanes, value_of_lane, code_of(unit));
  }

  __device__ __forceinline__ Vector<uint32_t, 1> operator()(const Values& values, float /*reciprocal*/) const {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) word += code_of(values[i]) << 4 * (i ^ 1);
    return {word};
  }
};

// A large input repays a table, which a few large thread blocks then use for many spans.
template <bool kLarge>
struct Encode8 {
  using Setup = const float*;
  static constexpr bool kSearches = false;
  static constexpr int kBits = 8;
  static constexpr int kThreads = kLarge ? 512 : 128;
  static constexpr int kBlocksPerSm = kLarge ? 2 : 0;
  const CodeSearch* search;
  bool tabulated;

  __device__ explicit Encode8(const float* map) {
    __shared__ CodeSearch shared;
    tabulated = shared.fill(map, kLarge);
    search = &shared;
  }

  __device__ __forceinline__ Vector<uint32_t, 2> operator()(const Values& values, float reciprocal) const {
    if constexpr (!kLarge) {
      Vector<uint32_t, 2> words{};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) words[i / 4] |= search->by_bisection(values[i]) << 8 * (i % 4);
      return words;
    }
    return search->eight_codes(values, tabulated && normalizes(reciprocal));
  }
};

// Combines each chunk's part with the others of its block. All threads of a block get the same bits.
template <class Part, class Combine>
__device__ __forceinline__ void spread_over_blocks(Part (&parts)[kChunks], int block_shift, Combine combine) {
#pragma unroll
  for (int step = 0; step < 5; ++step) {
    if (block_shift <= step + 3) break;
#pragma unroll
    for (Part& part : parts) part = combine(part, __shfl_xor_sync(kAllLanes, part, 1 << step));
  }
  if (block_shift <= 8) return;
  Part low = combine(parts[0], parts[1]);
  Part high = combine(parts[2], parts[3]);
  if (block_shift > 9) low = high = combine(low, high);
  if (block_shift > 10) {
    __shared__ Part of_warp[32];
    const unsigned warp = threadIdx.x / 32;
    if (threadIdx.x % 32 == 0) of_warp[warp] = low;
    __syncthreads();
    low = combine(low, of_warp[warp ^ 1]);
    if (block_shift > 11) low = combine(low, combine(of_warp[warp ^ 2], of_warp[warp ^ 3]));
    high = low;
    __syncthreads();
  }
  parts[0] = parts[1] = low;
  parts[2] = parts[3] = high;
}

// Replaces each absmax with the scale of least error.
template <class Encode>
__device__ __forceinline__ void search_scales(const Values (&values)[kChunks], int block_shift, const Encode& encode,
                                              uint32_t (&scales)[kChunks]) {
  Fit best[kChunks] = {};
  float reciprocals[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) reciprocals[chunk] = block_reciprocal(float_of(scales[chunk]), true);
#pragma unroll 1
  for (int trial = 0; trial < trial_count(Encode::kSignBit); ++trial) {
    float cross[kChunks] = {};
    float squares[kChunks] = {};
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const float unit = values[i / kWidth][i % kWidth] * reciprocals[i / kWidth];
      const float nearest = encode.nearest(unit * trial_reciprocal(trial));
      cross[i / kWidth] += unit * nearest;
      squares[i / kWidth] += nearest * nearest;
    }
    const auto add = [](float a, float b) { return a + b; };
    spread_over_blocks(cross, block_shift, add);
    spread_over_blocks(squares, block_shift, add);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) best[chunk] = better_fit(best[chunk], cross[chunk], squares[chunk]);
  }
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk)
    scales[chunk] = bits_of(searched_scale(float_of(scales[chunk]), best[chunk]));
}

template <class T, class Encode>
__device__ __forceinline__ void quantize_span(const Quantize& args, int64_t start, bool aligned, const Encode& encode) {
  const int count = int(lesser(Encode::kThreads * kPerThread, args.count - start));
  const bool whole = count == Encode::kThreads * kPerThread;
  const int first = threadIdx.x / 32 * (kChunks * 256) + threadIdx.x % 32 * kWidth;
  const T* input = static_cast<const T*>(args.input.data) + start;

  Values values[kChunks];
  if (whole && aligned) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) values[chunk] = load_floats<kWidth>(input + first + chunk * 256);
  } else {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int element = first + i / kWidth * 256 + i % kWidth;
      values[i / kWidth][i % kWidth] = element < count ? float(input[element]) : 0.0F;
    }
  }
  if (args.offset.data != nullptr) {
    const float offset = *static_cast<const float*>(args.offset.data);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (first + i / kWidth * 256 + i % kWidth < count) values[i / kWidth][i % kWidth] -= offset;
    }
  }

  uint32_t largest[kChunks] = {};
#pragma unroll
  for (int i = 0; i < kChunks * kWidth; ++i) {
    largest[i / kWidth] = max_magnitude(largest[i / kWidth], values[i / kWidth][i % kWidth]);
  }
  spread_over_blocks(largest, args.block_shift, [](uint32_t a, uint32_t b) { return max(a, b); });
  if constexpr (Encode::kSearches) search_scales(values, args.block_shift, encode, largest);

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
    auto words = encode(values[chunk], reciprocal);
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

template <class T, class Encode>
__global__ void __launch_bounds__(Encode::kThreads, Encode::kBlocksPerSm)
    quantize_kernel(Quantize args, bool aligned, const __grid_constant__ typename Encode::Setup setup) {
  constexpr int64_t kSpan = Encode::kThreads * kPerThread;
  const Encode encode(setup);
  for (int64_t start = blockIdx.x * kSpan; start < args.count; start += gridDim.x * kSpan) {
    quantize_span<T>(args, start, aligned, encode);
    if constexpr (Encode::kBlocksPerSm == 0) break;
  }
}

template <class Encode>
void quantize(Context& context, const Quantize& args, const typename Encode::Setup& setup) {
  const int resident = use_gpu(context.device).multiprocessors * Encode::kBlocksPerSm;
  const int64_t spans = ceil_div(args.count, Encode::kThreads * kPerThread);
  const Grid grid{unsigned(resident > 0 ? lesser(spans, resident) : spans), Encode::kThreads};
  const bool aligned = is_aligned(args.input, 16);
  with_dtype(args.dtype, [&]<class T>(T) { launch<quantize_kernel<T, Encode>>(context, grid, args, aligned, setup); });
}

}  // namespace

void quantize_4bit(Context& context, const Quantize& args, const Codebook4& codebook) {
  const auto plain = codebook.sign_bit ? quantize<Encode4<true, false>> : quantize<Encode4<false, false>>;
  const auto searching = codebook.sign_bit ? quantize<Encode4<true, true>> : quantize<Encode4<false, true>>;
  (args.search ? searching : plain)(context, args, Buckets(codebook));
}

void quantize_8bit(Context& context, const Quantize& args, Buffer map) {
  (args.count >= 1 << 21 ? quantize<Encode8<true>> : quantize<Encode8<false>>)(context, args,
                                                                               static_cast<const float*>(map.data));
}

}  // namespace bnb::cuda
