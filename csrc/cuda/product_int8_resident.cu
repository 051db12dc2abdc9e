// LLM.int8's product for the few rows of generation, in one launch with no barrier across the grid: every thread
// block keeps the input and its codes in shared memory. Outlier columns are picked from the weights' registers.
#include "cuda/product_int8.cuh"

namespace bnb::cuda {
namespace {

constexpr int kMaxRows = 8;
constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;
constexpr int kLoads = 4;
constexpr int kStep = 64 * kLoads;

struct Fixed {
  uint32_t largest[kWarps][kMaxRows];
  float partial[2][kWarps][kMaxRows][16];  // tiles take the two in turn, so that each needs one barrier
};

// Where the parts of shared memory start, after Fixed.
struct Layout {
  int pitch;  // of the codes: whole steps, and half a line more for the banks
  int codes;
  int mask;
  int end;

  explicit Layout(const ProductInt8& args)
      : pitch(int(ceil_div(args.k, kStep)) * kStep + 64),
        codes(int(sizeof(Fixed) + args.m * args.k * size_of(args.dtype))),
        mask(codes + int(args.m) * pitch),
        end(mask + pitch / 8) {}
};

// One step of 16 weight rows. Past the weight's edges there are zeros, or the last row again.
template <bool kRagged>
struct PendingItem {
  PendingRun<1, kRagged> runs[kLoads][2];

  __device__ __forceinline__ void load(const PitchedInt8& args, int tile, int step) {
    const auto* weight = static_cast<const uint8_t*>(args.weight.data);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t feature = lesser(tile * 16 + half * 8 + threadIdx.x % 32 / 4, args.n - 1);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int k = step * kStep + i * 64 + threadIdx.x % 4 * 16;
        runs[i][half] = {};
        if (k < args.k)
          runs[i][half].load(weight + feature * args.weight_pitch + k, weight + args.n * args.weight_pitch);
      }
    }
  }
};

struct Item {
  Vector<uint32_t, 4> words[kLoads][2];

  template <bool kRagged>
  __device__ __forceinline__ explicit Item(const PendingItem<kRagged>& pending) {
#pragma unroll
    for (int i = 0; i < kLoads * 8; ++i) words[i / 8][i / 4 % 2][i % 4] = pending.runs[i / 8][i / 4 % 2].word(i % 4);
  }
};

__device__ __forceinline__ float code_at(const Vector<uint32_t, 4>& words, int i) {
  const uint32_t word = i < 8 ? (i < 4 ? words[0] : words[1]) : (i < 12 ? words[2] : words[3]);
  return float(int8_t(word >> 8 * (i % 4)));
}

template <class T, int kRows>
class ResidentInput {
 public:
  __device__ __forceinline__ ResidentInput(uint8_t* shared, const Layout& layout, const ProductInt8& args)
      : fixed_(*reinterpret_cast<Fixed*>(shared)),
        values_(reinterpret_cast<EightValues<T>*>(&fixed_ + 1)),
        codes_(shared + layout.codes),
        mask_(shared + layout.mask),
        pitch_(layout.pitch),
        rows_(int(args.m)),
        chunks_(int(args.k / 8)) {}

  __device__ __forceinline__ void scan(const ProductInt8& args) const {
    uint32_t largest[kRows] = {};
#pragma unroll(kRows > 2 ? 1 : 4)
    for (int chunk = threadIdx.x; chunk < pitch_ / 8; chunk += kThreads) {
      EightValues<T> values[kRows] = {};
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r < rows_ && chunk < chunks_)
          values[r] = static_cast<const EightValues<T>*>(args.input.data)[r * chunks_ + chunk];
      }
      uint32_t outliers = 0;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r < rows_ && chunk < chunks_) values_[r * chunks_ + chunk] = values[r];
        largest[r] = max(largest[r], values[r].scan(outlier_limit(args.threshold), outliers));
      }
      mask_[chunk] = uint8_t(outliers);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const uint32_t of_warp = warp_max(largest[r]);
      if (threadIdx.x % 32 == 0) fixed_.largest[threadIdx.x / 32][r] = of_warp;
    }
  }

  // After a barrier. Returns the steps of this lane's two rows of the tensor cores' result.
  __device__ __forceinline__ float2 encode() const {
    float2 steps{};
    for (int r = 0; r < rows_; ++r) {
      const float absmax = float_of(warp_max(fixed_.largest[threadIdx.x % kWarps][r]));
      if (r / 2 == threadIdx.x % 4) (r % 2 == 0 ? steps.x : steps.y) = int8_step(absmax);
      const float multiplier = int8_multiplier(absmax);
      for (int chunk = threadIdx.x; chunk < chunks_; chunk += kThreads) {
        const EightValues<T> values = values_[r * chunks_ + chunk];
        reinterpret_cast<uint2*>(codes_ + r * pitch_)[chunk] = values.codes(multiplier, mask_[chunk]);
      }
    }
    return steps;
  }

  __device__ __forceinline__ void multiply(const Item& item, int step, int (&sums)[2][2],
                                           float (&outliers)[2][kRows]) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int k = step * kStep + i * 64 + threadIdx.x % 4 * 16;
      const int row = threadIdx.x % 32 / 4;
      Vector<uint32_t, 4> x{};
      if (row < rows_ && k < 8 * chunks_) x = *reinterpret_cast<const Vector<uint32_t, 4>*>(codes_ + row * pitch_ + k);
#pragma unroll
      for (int j = 0; j < 8; ++j) mma_int8(sums[j % 2], item.words[i][j % 2][j / 2], x[j / 2]);

      for (uint32_t bits = *reinterpret_cast<const uint16_t*>(mask_ + k / 8); bits != 0; bits &= bits - 1) {
        const int bit = __ffs(bits) - 1;
        const float weights[2] = {code_at(item.words[i][0], bit), code_at(item.words[i][1], bit)};
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const float value = reinterpret_cast<const T*>(values_ + min(r, rows_ - 1) * chunks_)[k + bit];
          outliers[0][r] += weights[0] * value;
          outliers[1][r] += weights[1] * value;
        }
      }
      __syncwarp();
    }
  }

 private:
  Fixed& fixed_;
  EightValues<T>* values_;
  uint8_t* codes_;
  uint8_t* mask_;
  int pitch_;
  int rows_;
  int chunks_;
};

template <class T, int kRows, bool kRagged>
__global__ void __launch_bounds__(kThreads, 1)
    product_resident_kernel(const __grid_constant__ PitchedInt8 args, Layout layout) {
  extern __shared__ __align__(16) uint8_t shared_bytes[];
  auto& partial = reinterpret_cast<Fixed*>(shared_bytes)->partial;
  const int warp = warp_index();
  const int lane = threadIdx.x % 32;
  const int tiles = int(ceil_div(args.n, 16));
  const int steps = int(ceil_div(args.k, kStep));
  if (warp == 0 && elect_one()) {
    const int64_t start = int64_t{blockIdx.x} * 16 * args.weight_pitch;
    prefetch_to_l2(static_cast<const int8_t*>(args.weight.data) + start,
                   lesser(32 << 10, lesser(16 * args.weight_pitch, args.n * args.weight_pitch - start)));
  }
  await_previous_kernel();

  const ResidentInput<T, kRows> input(shared_bytes, layout, args);
  input.scan(args);
  PendingItem<kRagged> pending;
  pending.load(args, blockIdx.x, warp);
  __syncthreads();
  const float2 row_steps = input.encode();
  __syncthreads();

  for (int tile = blockIdx.x, turn = 0; tile < tiles; tile += gridDim.x, turn ^= 1) {
    const int row = threadIdx.x / 16;
    const int feature = tile * 16 + threadIdx.x % 16;
    const bool stores = row < args.m && feature < args.n;
    const float absmax = stores ? static_cast<const float*>(args.absmax.data)[feature] : 0.0F;
    const T bias = stores && args.bias.data != nullptr ? static_cast<const T*>(args.bias.data)[feature] : T(0.0F);

    int sums[2][2] = {};
    float outliers[2][kRows] = {};
    for (int step = warp; step < steps; step += kWarps) {
      const Item item(pending);
      const bool same_tile = step + kWarps < steps;
      if (same_tile || tile + gridDim.x < tiles)
        pending.load(args, same_tile ? tile : tile + gridDim.x, same_tile ? step + kWarps : warp);
      input.multiply(item, step, sums, outliers);
    }

#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const int r = i / 2;
      float sum = outliers[i % 2][r];
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      sum += float(sums[i % 2][r % 2]) * (r % 2 == 0 ? row_steps.x : row_steps.y);
      if (lane % 4 == r / 2) partial[turn][warp][r][i % 2 * 8 + lane / 4] = sum;
    }
    __syncthreads();
    if (!stores) continue;
    float sum = 0;
    for (const auto& of_warp : partial[turn]) sum += of_warp[row][threadIdx.x % 16];
    static_cast<T*>(args.output.data)[row * args.n + feature] = T(sum * int8_step(absmax) + float(bias));
  }
}

template <int kRows>
void launch_rows(Context& context, const Gpu& gpu, const PitchedInt8& args) {
  const Layout layout(args);
  const Grid grid{unsigned(lesser(ceil_div(args.n, 16), gpu.multiprocessors)), kThreads, layout.end,
                  gpu.overlaps_kernels()};
  with_dtype(args.dtype, [&]<class T>(T) {
    if (args.weight_pitch == args.k && is_aligned(args.weight, 16))
      return launch<product_resident_kernel<T, kRows, false>>(context, grid, args, layout);
    launch<product_resident_kernel<T, kRows, true>>(context, grid, args, layout);
  });
}

}  // namespace

bool fits_resident_int8(const Gpu& gpu, const ProductInt8& args) {
  return args.m <= kMaxRows && Layout(args).end <= gpu.shared_bytes;
}

void product_int8_resident(Context& context, const Gpu& gpu, const PitchedInt8& args) {
  (args.m == 1 ? launch_rows<1> : args.m <= 4 ? launch_rows<4> : launch_rows<kMaxRows>)(context, gpu, args);
}

}  // namespace bnb::cuda
