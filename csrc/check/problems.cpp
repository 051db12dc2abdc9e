#include "check/problems.h"

#include <cstring>
#include <random>

#include "cpu/simd_scalar.h"

namespace bnb::check {
namespace {

constexpr Codebook4 kCodebooks[] = {nf4_codebook(), fp4_codebook()};

// Makes a problem's inputs, the same on every platform, and records its outputs.
class Data {
 public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): both backends must get the same numbers
  Data(Bench& bench, DType dtype) : bench_(bench), dtype_(dtype) {}

  Buffer bytes(int64_t count, uint32_t limit = 256) {
    Bytes drawn(count);
    for (uint8_t& byte : drawn) byte = static_cast<uint8_t>(random_() % limit);
    return bench_.place(drawn);
  }

  // Multiples of 2^-12 from `low` to `high`.
  Floats draw(int64_t count, int low, int high) {
    Floats drawn(count);
    for (float& value : drawn) value = float(int(uint32_t(random_()) % (4096U * (high - low))) + 4096 * low) / 4096;
    return drawn;
  }

  Buffer place(const Floats& values, DType dtype) {
    Bytes stored(values.size() * size_of(dtype));
    cpu::with_dtype(dtype, [&]<class T>(T) {
      cpu::convert_floats<cpu::Scalar>(values.data(), std::ssize(values), reinterpret_cast<T*>(stored.data()));
    });
    return bench_.place(stored);
  }

  Buffer integers(const std::vector<int64_t>& values) {
    Bytes stored(values.size() * sizeof(int64_t));
    std::memcpy(stored.data(), values.data(), stored.size());
    return bench_.place(stored);
  }

  Buffer elements(int64_t count) { return place(draw(count, -2, 2), dtype_); }
  Buffer magnitudes(int64_t count) { return place(draw(count, 1, 2), DType::f32); }

  // Ascending, with zero where the optimizers' maps have it.
  Buffer map(bool is_signed = true) {
    Floats entries(256);
    for (int i = 0; i < 256; ++i) {
      const float step = is_signed ? float(i - 127) / 128 : float(i) / 255;
      entries[i] = step * fabsf(step);
    }
    return place(entries, DType::f32);
  }

  Weight4 weight(int64_t count, int block_shift, bool nested) {
    const int64_t blocks = ceil_div(count, 1 << block_shift);
    const Buffer packed = bytes(ceil_div(count, 2));
    if (!nested) return {packed, {magnitudes(blocks), {}, {}, {}, block_shift, kNestedShift4bit}, &kCodebooks[1]};
    return {packed,
            {bytes(blocks), magnitudes(blocks / 256 + 1), map(), magnitudes(1), block_shift, kNestedShift4bit},
            &kCodebooks[0]};
  }

  Floats floats(const Buffer& buffer, int64_t count, DType dtype) {
    const Bytes stored = bench_.fetch(buffer, count * size_of(dtype));
    Floats values(count);
    cpu::with_dtype(dtype, [&]<class T>(T) {
      cpu::convert_floats<cpu::Scalar>(reinterpret_cast<const T*>(stored.data()), count, values.data());
    });
    return values;
  }

  void record(const char* name, Floats values, DType dtype, bool stored) {
    const float rounding = dtype == DType::f32 ? 2e-5F : dtype == DType::f16 ? 0x1p-9F : 0x1p-6F;
    bench_.outcomes.push_back({name, std::move(values), rounding, stored});
  }
  void record(const char* name, const Buffer& buffer, int64_t count, DType dtype, bool stored = true) {
    record(name, floats(buffer, count, dtype), dtype, stored);
  }
  void record_codes(const char* name, const Buffer& buffer, int64_t count, bool stored = true) {
    const Bytes codes = bench_.fetch(buffer, count);
    bench_.outcomes.push_back({name, {codes.begin(), codes.end()}, 0, stored});
  }

 private:
  Bench& bench_;
  DType dtype_;
  std::mt19937 random_;
};

Floats decoded(Bench& bench, DType dtype, const Weight4& weight, int64_t count) {
  Data spare(bench, dtype);  // so that both backends draw the same numbers
  const Buffer output = spare.magnitudes(count);
  bench.backend.dequantize_4bit(bench.context, {weight, 0, 1, count, 0, {}, output, 0, DType::f32});
  return spare.floats(output, count, DType::f32);
}

// What a backend without the fused kernel computes: one route for each row, in double.
Floats multiply(Data& data, const Product4& args, const Floats& weight, const std::vector<int64_t>& routes,
                int64_t fan) {
  const int64_t experts = std::ssize(weight) / (args.n * args.k);
  const int64_t outputs = args.transposed ? args.k : args.n;
  const int64_t depth = args.transposed ? args.n : args.k;
  const Floats input = data.floats(args.input, args.m / fan * depth, args.dtype);
  const Floats bias = args.bias.data != nullptr ? data.floats(args.bias, outputs, args.dtype) : Floats(outputs);
  Floats results(args.m * outputs);
  for (int64_t i = 0; i < args.m * outputs; ++i) {
    const int64_t row = i / outputs;
    const int64_t output = i % outputs;
    double sum = bias[output];
    for (int64_t j = 0; j < depth && routes[row] < experts; ++j) {
      const int64_t element = args.transposed ? j * args.k + output : output * args.k + j;
      sum += double{input[row / fan * depth + j]} * weight[routes[row] * args.n * args.k + element];
    }
    results[i] = static_cast<float>(sum);
  }
  return results;
}

Product4 plain_product(Data& data, DType dtype, int64_t m, int64_t k, bool transposed) {
  constexpr int64_t n = 37;
  return {.weight = data.weight(n * k, k % 64 == 0 || m > 3 ? 6 : 5, m % 2 == 1),
          .m = m,
          .n = n,
          .k = k,
          .transposed = transposed,
          .dtype = dtype,
          .input = data.elements(m * greater(n, k)),
          .bias = data.elements(greater(n, k)),
          .output = data.elements(m * greater(n, k))};
}

constexpr int64_t kStackRows = int64_t{3} * 37;
constexpr int64_t kStackColumns = 323;

// `entry` may be null. `values` are the stack's.
template <class Entry, class Weight>
void check_grouped(Bench& bench, Data& data, DType dtype, Entry entry, const Weight& weight, const Floats& values) {
  const std::vector<int64_t> routes{2, 0, 3, 2, 1, 1};
  for (const bool transposed : {false, true}) {
    const Grouped args{3,
                       6,
                       kStackRows / 3,
                       kStackColumns,
                       transposed,
                       dtype,
                       data.elements(6 * kStackColumns),
                       data.integers(routes),
                       2,
                       data.elements(6 * kStackColumns)};
    if (entry != nullptr) entry(bench.context, args, weight);
    data.record("grouped products",
                entry != nullptr ? data.floats(args.output, args.m * (transposed ? args.k : args.n), dtype)
                                 : multiply(data, product_of(args, {}), values, routes, args.fan),
                dtype, false);
  }
}

Quantize quantize_of(Data& data, DType dtype, int64_t count, int block_shift) {
  return {data.elements(count), dtype, count, block_shift, {}, true, data.bytes(count), data.magnitudes(count)};
}

}  // namespace

void quantize_4bit(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  for (int trial = 0; trial < 4; ++trial) {
    Quantize args = quantize_of(data, dtype, 20'001, trial == 1 ? 10 : 6);
    args.search = trial >= 2;
    bench.backend.quantize_4bit(bench.context, args, kCodebooks[trial % 2]);
    data.record_codes("4-bit codes", args.codes, ceil_div(args.count, 2), !args.search);
    // Trials that tie give scales that are far apart.
    if (!args.search) data.record("4-bit scales", args.absmax, ceil_div(args.count, 1 << args.block_shift), DType::f32);
  }
}

void quantize_8bit(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  for (const int64_t count : {1'001, 40'001}) {
    Quantize args = quantize_of(data, dtype, count, 8);
    if (count < 2'000) args.offset = data.magnitudes(1);
    bench.backend.quantize_8bit(bench.context, args, data.map());
    data.record_codes("8-bit codes", args.codes, count);
    data.record("8-bit scales", args.absmax, ceil_div(count, 256), DType::f32);
  }
}

void dequantize_4bit(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  const Buffer output = data.elements(20'001);
  bench.backend.dequantize_4bit(bench.context, {data.weight(20'001, 6, true), 0, 1, 20'001, 0, {}, output, 0, dtype});
  data.record("decoded 4-bit weights", output, 20'001, dtype);
  const Picks picks{data.integers({4, 0, 3}), 5};
  bench.backend.dequantize_4bit(bench.context,
                                {data.weight(1'000, 5, false), 7, 3, 150, 151, picks, output, 153, dtype});
  data.record("picked 4-bit rows", output, 459, dtype);
}

void dequantize_8bit(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  const Dequantize8 args{data.bytes(3'001),    data.map(), data.weight(3'001, 6, true).scales, 3'001,
                         data.elements(3'001), dtype};
  bench.backend.dequantize_8bit(bench.context, args);
  data.record("decoded 8-bit values", args.output, args.count, dtype);
}

void product_4bit(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  for (const int64_t k : {640, 352, 75}) {
    for (const int64_t m : {1, 3, 6}) {
      const Product4 args = plain_product(data, dtype, m, k, m == 3 && k != 640);
      const bool fused = bench.backend.route_4bit(bench.context, args).fused;
      if (fused) bench.backend.product_4bit(bench.context, args);
      data.record(
          "4-bit products",
          fused ? data.floats(args.output, m * (args.transposed ? k : args.n), dtype)
                : multiply(data, args, decoded(bench, dtype, args.weight, args.n * k), std::vector<int64_t>(m), 1),
          dtype, false);
    }
  }
}

void grouped_4bit(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  const Weight4 weight = data.weight(kStackRows * kStackColumns, 6, false);
  check_grouped(bench, data, dtype, bench.backend.grouped_4bit, weight,
                decoded(bench, dtype, weight, kStackRows * kStackColumns));
}

void grouped_int8(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  const WeightInt8 weight{data.bytes(kStackRows * kStackColumns), data.magnitudes(kStackRows)};
  const Buffer values = data.magnitudes(kStackRows * kStackColumns);
  bench.backend.dequantize_rows(bench.context,
                                {weight.codes, weight.absmax, kStackRows, kStackColumns, values, DType::f32});
  check_grouped(bench, data, dtype, bench.backend.grouped_int8, weight,
                data.floats(values, kStackRows * kStackColumns, DType::f32));
}

void quantize_rows(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  const QuantizeInt8 args{data.elements(5'500), dtype, 5, 1'100, 1.95F, data.bytes(5'500), data.magnitudes(5),
                          data.bytes(1'100)};
  bench.backend.quantize_rows(bench.context, args);
  data.record_codes("int8 codes", args.codes, 5'500);
  data.record("int8 scales", args.absmax, 5, DType::f32);
  data.record_codes("outlier columns", args.outlier_columns, 1'100);
}

void quantize_columns(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  const QuantizeInt8 args{data.elements(5'250), dtype, 70, 75, 1.95F, data.bytes(5'250), data.magnitudes(75)};
  bench.backend.quantize_columns(bench.context, args);
  data.record_codes("int8 codes by column", args.codes, 5'250);
  data.record("int8 scales by column", args.absmax, 75, DType::f32);
}

void dequantize_rows(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  const DequantizeRows args{data.bytes(5'500),
                            data.magnitudes(5),
                            5,
                            1'100,
                            data.elements(5'500),
                            dtype,
                            {data.integers({4, 0, 3, 3, 1}), 5}};
  bench.backend.dequantize_rows(bench.context, args);
  data.record("decoded int8 values", args.output, 5'500, dtype);
}

void matmul_int8(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  constexpr int64_t m = 3;
  constexpr int64_t n = 17;
  constexpr int64_t k = 801;
  const MatmulInt8 args{data.bytes(m * k), data.bytes(n * k), m, n, k, data.bytes(4 * m * n)};
  // A level may leave this product to torch, so what is recorded is the error of those that take it.
  Floats errors(m * n);
  if (bench.backend.matmul_int8(bench.context, args)) {
    const Bytes input = bench.fetch(args.input, m * k);
    const Bytes weight = bench.fetch(args.weight, n * k);
    int32_t sums[m * n];
    std::memcpy(sums, bench.fetch(args.sums, sizeof(sums)).data(), sizeof(sums));
    for (int64_t i = 0; i < m * n; ++i) {
      for (int64_t j = 0; j < k; ++j) sums[i] -= int8_t(input[i / n * k + j]) * int8_t(weight[i % n * k + j]);
      errors[i] = float(sums[i]);
    }
  }
  data.record("errors of integer products", errors, DType::f32, true);
}

void dequantize_sums(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  // Each of these is two sums.
  const Buffer sums = data.integers(std::vector<int64_t>(1'665, (int64_t{7'000} << 32) + 30'000));
  const DequantizeSums args{
      sums, data.magnitudes(3), data.magnitudes(1'110), data.magnitudes(1'110), 3, 1'110, data.elements(3'330), dtype};
  bench.backend.dequantize_sums(bench.context, args);
  data.record("scaled sums", args.output, 3'330, dtype);
}

void product_int8(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  constexpr int64_t n = 37;
  constexpr int64_t k = 333;
  for (const int64_t m : {1, 11}) {
    const ProductInt8 args{data.bytes(n * k), data.magnitudes(n),  m, n, k, 1.97F, dtype, data.elements(m * k),
                           data.elements(n),  data.elements(m * n)};
    bench.backend.product_int8(bench.context, args);
    data.record("int8 products", args.output, m * n, dtype, false);
  }
}

void optimizer_step(Bench& bench, DType dtype) {
  Data data(bench, dtype);
  constexpr int64_t count = 1'101;
  constexpr int64_t blocks = ceil_div(count, kStateBlock);
  for (int trial = 0; trial < 12; ++trial) {
    const auto rule = static_cast<Rule>(trial / 2);
    const bool quantized = trial % 2 == 1;
    // Codes above 127 are positive, as a second moment in state1 must be.
    const auto state = [&](int64_t size) { return quantized ? bench.place(Bytes(size, 200)) : data.magnitudes(size); };
    const StepTensor tensor{data.elements(count),
                            data.elements(count),
                            state(2 * count),
                            state(count),
                            data.magnitudes(2 * blocks),
                            data.magnitudes(blocks),
                            data.integers({2}),
                            count,
                            0};
    const Settings settings{.lr = 0.5F,
                            .beta1 = 0.7F,
                            .beta2 = 0.8F,
                            .beta3 = 0.9F,
                            .alpha = 2,
                            .eps = 1e-8F,
                            .weight_decay = 0.1F,
                            .t_alpha = 9,
                            .t_beta3 = 9,
                            .grad_scale = 1,
                            .max_unorm = can_clip(rule) ? 0.5F : 0,
                            .nesterov = false,
                            .bias_correction = true,
                            .coupled = false,
                            .skip_zeros = false,
                            .stochastic = false,
                            .seed = 0};
    bench.backend.optimizer_step(bench.context,
                                 {rule, settings, {}, dtype, quantized, data.map(), data.map(false), &tensor, 1});
    data.record("updated parameters", tensor.parameter, count, dtype, false);
    data.record_codes("step counts", tensor.step, sizeof(int64_t));
    for (const Buffer& moments : {tensor.state1, tensor.state2}) {
      quantized ? data.record_codes("moments' codes", moments, count, false)
                : data.record("moments", moments, count, DType::f32, false);
    }
    data.record("moments' scales", tensor.absmax1, 2 * blocks, DType::f32, false);
  }
}

}  // namespace bnb::check
