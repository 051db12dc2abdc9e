// The CPU backend: picks the instruction set, and each product's route.
#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/detect.h"
#include "cpu/kernels.h"

namespace bnb::cpu {
namespace {

// The dot products that torch's GEMMs can use too; each includes those before it. Without one for their type, those
// GEMMs are far slower than in fp32.
enum class Dots { kNone, kInt8, kBf16, kTiles };

struct Level {
  const Kernels* kernels;
  decltype(Backend::product_int8) product_int8;
  decltype(Backend::product_4bit) product_4bit_bf16 = nullptr;
  Dots dots = Dots::kNone;
};

// In the order that detect_level counts them.
#if defined(BNB_X86)
constexpr const char* kLevelNames = "scalar avx2 avx512 avx512vnni avx512bf16 amx";
constexpr Level kLevels[] = {{&scalar_kernels, product_int8_scalar},
                             {&avx2_kernels, product_int8_avx2},
                             {&avx512_kernels, product_int8_avx2},
                             {&avx512_kernels, product_int8_vnni, nullptr, Dots::kInt8},
                             {&avx512_kernels, product_int8_vnni, product_4bit_bf16, Dots::kBf16},
                             {&avx512_kernels, product_int8_amx, product_4bit_amx, Dots::kTiles}};
#elif defined(BNB_ARM)
constexpr const char* kLevelNames = "scalar neon neondot neonbf16";
constexpr Level kLevels[] = {{&scalar_kernels, product_int8_scalar},
                             {&neon_kernels, product_int8_neon},
                             {&neon_kernels, product_int8_neondot},
                             {&neon_kernels, product_int8_neondot, product_4bit_bf16}};
#else
constexpr const char* kLevelNames = "scalar";
constexpr Level kLevels[] = {{&scalar_kernels, product_int8_scalar}};
#endif

std::atomic<int> active_level{detect_level()};

template <auto kKernel, class... Arguments>
void run(Context& context, Arguments... arguments) {
  (kLevels[active_level].kernels->*kKernel)(context, arguments...);
}

// Touching a large new tensor a small page at a time takes several times as long as filling it.
void ask_for_huge_pages([[maybe_unused]] const Buffer& buffer, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr int64_t page = 2 << 20;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(buffer.data) % page);
  if (bytes >= 16 * page)
    madvise(static_cast<char*>(buffer.data) + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

void quantize_4bit(Context& context, const Quantize& args, const Codebook4& codebook) {
  ask_for_huge_pages(args.codes, args.count / 2);
  run<&Kernels::quantize_4bit>(context, args, codebook);
}

void quantize_8bit(Context& context, const Quantize& args, Buffer map) {
  ask_for_huge_pages(args.codes, args.count);
  run<&Kernels::quantize_8bit>(context, args, map);
}

void dequantize_4bit(Context& context, const Dequantize4& args) {
  ask_for_huge_pages(args.output, args.rows * args.columns * size_of(args.dtype));
  run<&Kernels::dequantize_4bit>(context, args);
}

void dequantize_8bit(Context& context, const Dequantize8& args) {
  ask_for_huge_pages(args.output, args.count * size_of(args.dtype));
  run<&Kernels::dequantize_8bit>(context, args);
}

void quantize_rows(Context& context, const QuantizeInt8& args) {
  ask_for_huge_pages(args.codes, args.rows * args.columns);
  run<&Kernels::quantize_rows>(context, args);
}

void quantize_columns(Context& context, const QuantizeInt8& args) {
  ask_for_huge_pages(args.codes, args.rows * args.columns);
  run<&Kernels::quantize_columns>(context, args);
}

void dequantize_rows(Context& context, const DequantizeRows& args) {
  ask_for_huge_pages(args.output, args.rows * args.columns * size_of(args.dtype));
  run<&Kernels::dequantize_rows>(context, args);
}

bool matmul_int8(Context& context, const MatmulInt8& args) {
  if (kLevels[active_level].dots >= Dots::kInt8) return false;
  ask_for_huge_pages(args.sums, args.m * args.n * int64_t{sizeof(int32_t)});
  run<&Kernels::matmul_int8>(context, args);
  return true;
}

void dequantize_sums(Context& context, const DequantizeSums& args) {
  ask_for_huge_pages(args.output, args.rows * args.columns * size_of(args.dtype));
  run<&Kernels::dequantize_sums>(context, args);
}

void product_4bit(Context& context, const Product4& args) {
  const auto in_bf16 = kLevels[active_level].product_4bit_bf16;
  if (in_bf16 != nullptr && args.dtype == DType::bf16 && blocks_reach_64(args)) return in_bf16(context, args);
  run<&Kernels::product_4bit>(context, args);
}

void product_int8(Context& context, const ProductInt8& args) { kLevels[active_level].product_int8(context, args); }

// On AMD's AVX-512 processors torch's fp32 GEMM runs at half the speed of the fused product.
bool beats_fp32_gemm([[maybe_unused]] int level) {
#ifdef BNB_X86
  static const bool intel = is_intel();
  return !intel && kLevels[level].kernels == &avx512_kernels;
#else
  return false;
#endif
}

DType gemm_dtype(DType dtype) {
  return dtype == DType::bf16 && kLevels[active_level].dots >= Dots::kBf16 ? dtype : DType::f32;
}

Route route_4bit(Context& context, const Product4& args) {
  const int level = active_level;
  const DType panel_dtype = gemm_dtype(args.dtype);
  // Tiles keep up with a GEMM at any rows, if the weight has work for every thread.
  const int64_t most_on_tiles = args.n >= int64_t{kTileGroup} * context.threads ? args.m : 256;
  const int64_t most_in_long_blocks = kLevels[level].dots == Dots::kTiles ? most_on_tiles : kMaxFusedRows;
  // In blocks of 32 the fused product is in fp32, and a bf16 GEMM soon catches up.
  const int64_t most_in_bf16 = blocks_reach_64(args) ? most_in_long_blocks : 16;
  const int64_t most = panel_dtype == DType::bf16 ? most_in_bf16 : beats_fp32_gemm(level) ? args.m : kMaxFusedRows;
  // One lane's running sum is too long for fp32 accuracy.
  const int64_t fused_rows = level != 0 ? most : args.dtype != DType::f32 ? 4 : 0;
  // Only the last row's last step may reach past the weight.
  const bool long_enough = args.k % 32 == 0 || args.k > 64;
  return {.fused = !args.transposed && long_enough && args.m <= fused_rows,
          .panel_dtype = panel_dtype,
          // A panel stays in cache. Panels of columns are wider, so that they read whole cache lines.
          .panel_bytes =
              greater(int64_t{context.threads} << 21, args.transposed ? 256 * args.n * size_of(panel_dtype) : 0)};
}

constexpr Backend kBackend{
    .version = kBackendVersion,
    .levels = kLevelNames,
    .architectures = "",
    .cap = [](int level) { active_level = static_cast<int>(lesser(level, detect_level())); },
    .level = [](int /*device*/) { return active_level.load(); },
    .quantize_4bit = quantize_4bit,
    .quantize_8bit = quantize_8bit,
    .dequantize_4bit = dequantize_4bit,
    .dequantize_8bit = dequantize_8bit,
    .route_4bit = route_4bit,
    .product_4bit = product_4bit,
    .grouped_4bit = nullptr,
    .grouped_int8 = nullptr,
    .quantize_rows = quantize_rows,
    .quantize_columns = quantize_columns,
    .dequantize_rows = dequantize_rows,
    .matmul_int8 = matmul_int8,
    .dequantize_sums = dequantize_sums,
    .product_int8 = product_int8,
    .optimizer_step = run<&Kernels::optimizer_step>,
    .copy_rows = nullptr,
    .gemm_dtype = gemm_dtype,
    .paging = {},
};

}  // namespace
}  // namespace bnb::cpu

const bnb::Backend* bnb_backend() { return &bnb::cpu::kBackend; }
