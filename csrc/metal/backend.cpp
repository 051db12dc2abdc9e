// The Metal backend: which shader serves each entry, with how many tasks.
#include "metal/arguments.h"
#include "metal/launch.h"
#include "metal/unchecked.h"

namespace bnb::metal {
namespace {

// Past this, torch's GEMM on a decoded panel reads the weight fewer times.
constexpr int64_t kMostFusedRows = 16;

bool is_given(const Buffer& buffer) { return buffer.data != nullptr; }

QuantizeArguments arguments_of(const Quantize& args) {
  return {args.count, args.block_shift, is_given(args.offset), args.exact_zeros, args.search};
}

void quantize_4bit(Context& /*context*/, const Quantize& args, const Codebook4& codebook) {
  launch("quantize_4bit", args.dtype, ceil_div(args.count, 1 << args.block_shift), args.input, args.codes, args.absmax,
         codebook, arguments_of(args));
}

void quantize_8bit(Context& /*context*/, const Quantize& args, Buffer map) {
  launch("quantize_8bit", args.dtype, ceil_div(args.count, 1 << args.block_shift), args.input, args.offset, map,
         args.codes, args.absmax, arguments_of(args));
}

void dequantize_4bit(Context& /*context*/, const Dequantize4& args) {
  launch("dequantize_4bit", args.dtype, args.rows * ceil_div(args.columns, kSpan), args.weight, args.picks, args.output,
         WindowArguments{args.first, args.columns, args.pitch, args.output_pitch});
}

void dequantize_8bit(Context& /*context*/, const Dequantize8& args) {
  launch("dequantize_8bit", args.dtype, ceil_div(args.count, kSpan), args.codes, args.map, args.scales, args.output,
         args.count);
}

Route route_4bit(Context& /*context*/, const Product4& args) {
  return {
      .fused = args.m <= kMostFusedRows, .panel_dtype = args.dtype, .panel_bytes = args.m <= 128 ? 16 << 20 : 64 << 20};
}

template <class... Weight>
void multiply(const char* kernel, const Grouped& args, const Weight&... weight) {
  const bool routed = is_given(args.routes);
  const int tile_rows = routed ? 1 : kTile;
  const int64_t across = args.transposed ? ceil_div(args.k, kColumnsOfTask) : ceil_div(args.n, kTile);
  launch(kernel, args.dtype, ceil_div(args.m, tile_rows) * across, weight..., args.routes, args.input, args.bias,
         args.output,
         ProductArguments{args.m, args.n, args.k, routed ? args.experts : 0, args.fan, tile_rows, is_given(args.bias)});
}

void grouped_4bit(Context& /*context*/, const Grouped& args, const Weight4& weight) {
  multiply(args.transposed ? "product_4bit_transposed" : "product_4bit", args, weight);
}

void product_4bit(Context& context, const Product4& args) { grouped_4bit(context, as_grouped(args), args.weight); }

void grouped_int8(Context& /*context*/, const Grouped& args, const WeightInt8& weight) {
  multiply(args.transposed ? "grouped_int8_transposed" : "grouped_int8", args, weight.codes, weight.absmax);
}

void quantize_rows(Context& /*context*/, const QuantizeInt8& args) {
  const RowArguments sizes{args.rows, args.columns, args.threshold};
  launch("find_outlier_columns", args.dtype, ceil_div(args.columns, kSimdLanes), args.input, args.outlier_columns,
         sizes);
  launch("quantize_rows", args.dtype, args.rows, args.input, args.outlier_columns, args.codes, args.absmax, sizes);
}

void quantize_columns(Context& /*context*/, const QuantizeInt8& args) {
  launch("quantize_columns", args.dtype, ceil_div(args.columns, kSimdLanes), args.input, args.codes, args.absmax,
         RowArguments{args.rows, args.columns, args.threshold});
}

void dequantize_rows(Context& /*context*/, const DequantizeRows& args) {
  launch("dequantize_rows", args.dtype, args.rows, args.codes, args.absmax, args.picks, args.output,
         RowArguments{args.rows, args.columns, 0});
}

void dequantize_sums(Context& /*context*/, const DequantizeSums& args) {
  launch("dequantize_sums", args.dtype, args.rows, args.sums, args.row_absmax, args.column_absmax, args.bias,
         args.output, SumArguments{args.columns, is_given(args.bias)});
}

void product_int8(Context& context, const ProductInt8& args) {
  const QuantizeInt8 rows{.input = args.input,
                          .dtype = args.dtype,
                          .rows = args.m,
                          .columns = args.k,
                          .threshold = args.threshold,
                          .codes = context.allocate(context, args.m * args.k),
                          .absmax = context.allocate(context, 4 * args.m),
                          .outlier_columns = context.allocate(context, args.k)};
  quantize_rows(context, rows);
  launch("product_int8", args.dtype, ceil_div(args.m, kTile) * ceil_div(args.n, kTile), args.weight, args.absmax,
         args.input, rows.codes, rows.absmax, rows.outlier_columns, args.bias, args.output,
         ProductArguments{args.m, args.n, args.k, 0, 1, kTile, is_given(args.bias)});
}

void optimizer_step(Context& context, const OptimizerStep& args) {
  const bool clips = args.settings.max_unorm > 0;
  for (int64_t i = 0; i < args.tensor_count; ++i) {
    const StepTensor& tensor = args.tensors[i];
    const int64_t blocks = ceil_div(tensor.count, kStateBlock);
    const Buffer squares = context.allocate(context, 8 * (clips ? blocks : 1));
    const StepArguments step{.settings = args.settings,
                             .rule = args.rule,
                             .count = tensor.count,
                             .number = args.number,
                             .stream = tensor.stream,
                             .quantized = args.quantized,
                             .has_lr = is_given(args.lr),
                             .rounds_at_random = args.settings.stochastic && args.dtype == DType::bf16};
    const auto on_each_block = [&](const char* kernel) {
      launch(kernel, args.dtype, blocks, tensor.parameter, tensor.grad, tensor.state1, tensor.state2, tensor.absmax1,
             tensor.absmax2, args.map1, args.map2, tensor.step, args.lr, squares, step);
    };
    if (clips) on_each_block("measure_step");
    launch("begin_step", args.dtype, 1, tensor.step, squares, step);
    on_each_block("apply_step");
  }
}

}  // namespace

constinit const Backend kUnchecked{
    .version = kBackendVersion,
    .levels = "metal",
    .architectures = "",
    .cap = [](int /*level*/) {},
    .level = [](int /*device*/) { return 0; },
    .quantize_4bit = quantize_4bit,
    .quantize_8bit = quantize_8bit,
    .dequantize_4bit = dequantize_4bit,
    .dequantize_8bit = dequantize_8bit,
    .route_4bit = route_4bit,
    .product_4bit = product_4bit,
    .grouped_4bit = grouped_4bit,
    .grouped_int8 = grouped_int8,
    .quantize_rows = quantize_rows,
    .quantize_columns = quantize_columns,
    .dequantize_rows = dequantize_rows,
    .matmul_int8 = nullptr,
    .dequantize_sums = dequantize_sums,
    .product_int8 = product_int8,
    .optimizer_step = optimizer_step,
    .copy_rows = nullptr,
    .gemm_dtype = nullptr,
    .paging = {},
};

}  // namespace bnb::metal
