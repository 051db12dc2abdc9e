#include "cuda/hopper_costs.h"

#include <algorithm>
#include <cmath>
#include <iterator>

namespace bnb::cuda {
namespace {

double times(int64_t count, double each) { return static_cast<double>(count) * each; }

double memory_time(const Product4& args) { return times(args.n * args.k, 0.5 / 3.0e6); }

double step_time(const WgmmaShape& shape) {
  if (shape.features == 64) return 0.36 + 0.005 * shape.rows;
  return shape.rows <= 32 ? 0.74 : 0.6 + 0.0084 * shape.rows;
}

double wgmma_time(const Product4& args, const WgmmaShape& shape, int64_t tiles, int64_t steps, int64_t block_steps) {
  const int64_t rows = even_share(args.m, shape.rows);
  const double from_l2 = times(tiles * steps * kStep * (2 * rows + shape.features / 2), 1 / 7.6e6);
  double time = 1.7 + std::max({times(block_steps, step_time(shape)), 1.5 * memory_time(args), from_l2});
  if (args.k % 32 != 0) {
    // Strands read the input across cache lines, and their results are interleaved afterwards.
    const double slowing = times(lesser(args.m, 128), args.k % 8 == 0 ? 0.19 : 0.57) / 128;
    time += (time - 1.7) * slowing + 2.5 + times(args.m * args.n, 2.6e-6);
  }
  if (block_steps % steps == 0) return time;
  const int64_t pieces = ceil_div(tiles * steps, block_steps) + (steps % block_steps != 0 ? tiles : 0);
  return time + 1 + times(pieces * rows * shape.features, 2.5e-6) + times(ceil_div(steps, block_steps), 0.15);
}

// Clock cycles for each column of the busiest multiprocessor's tiles, which wait for L2 or the tensor cores.
double int8_cost(const Gpu& gpu, const ProductInt8& args, const WgmmaShape& shape) {
  const auto [rows, features] = shape;
  const int64_t tiles = ceil_div(args.m, rows) * ceil_div(args.n, features);
  const auto bytes = double(even_share(args.m, rows) + features);
  const double one_tile = std::max(bytes / 48, rows * features / 4096.0) + 0.5;
  return std::max(double(ceil_div(tiles, gpu.multiprocessors)) * one_tile, double(tiles) * bytes / 5200);
}

}  // namespace

WgmmaChoice best_wgmma(const Gpu& gpu, const Product4& args) {
  const Strands strands = Strands::of(args.k);
  const int64_t steps = strands.steps(args.k);
  // Blocks that are at different steps share no loads, so the activations must then stay in L2.
  const bool may_stagger = strands.input_copies() * args.m * args.k * 2 <= 24 << 20;
  WgmmaChoice best{{}, 1e30};
  for (int i = 0; i < static_cast<int>(std::size(kWgmmaShapes)); ++i) {
    const WgmmaShape& shape = kWgmmaShapes[i];
    if (shape.rows >= 2 * greater(args.m, 9) || (shape.rows < 128 && int64_t{shape.rows} * 2 < args.m)) continue;
    const int64_t tiles = ceil_div(args.m, shape.rows) * strands.tiles(args.n, shape.features);
    const auto consider = [&](int64_t block_steps) {
      const double time = wgmma_time(args, shape, tiles, steps, block_steps);
      if (time < best.time) best = {{i, static_cast<int>(block_steps)}, time};
    };
    consider(steps * ceil_div(tiles, gpu.multiprocessors));
    for (const int64_t ways : {gpu.multiprocessors / tiles, gpu.multiprocessors / tiles / 2}) {
      if (ways > 1) consider(ceil_div(steps, ways));
    }
    if (may_stagger) consider(ceil_div(tiles * steps, gpu.multiprocessors));
  }
  return best;
}

WgmmaShape best_int8_shape(const Gpu& gpu, const ProductInt8& args) {
  WgmmaShape best{16, 128};
  for (const int rows : kInt8WgmmaRows) {
    for (const WgmmaShape shape : {WgmmaShape{rows, 128}, WgmmaShape{rows, 64}}) {
      if (rows < 2 * greater(args.m, 16) && int8_cost(gpu, args, shape) < int8_cost(gpu, args, best)) best = shape;
    }
  }
  return best;
}

int best_grouped_rows(double rows_of_expert) {
  // Routing is uneven, so on average an expert's last tile is half empty.
  const auto time = [&](int rows) { return std::max(1.0, rows_of_expert / rows + 0.5) * step_time({rows, 128}); };
  return std::ranges::min(kGroupedWgmmaRows, {}, time);
}

double mma_time(const Gpu& gpu, const Product4& args, const MmaPlan& plan) {
  const Strands strands = Strands::of(args.k);
  const int64_t steps = strands.steps(args.k);
  const int64_t band_tiles = ceil_div(ceil_div(strands.most_rows(args.n), 16), plan.bands);
  const int64_t waves =
      ceil_div(int64_t{plan.bands} * strands.count() * ceil_div(args.m, plan.tile_rows), gpu.multiprocessors);
  const double decoding = times(waves * steps * band_tiles, plan.tile_rows > 16 ? 0.118 : 0.082);
  const double activations = times(steps * lesser(args.m, plan.tile_rows), 0.009);
  const double sums = plan.tile_rows > 8 ? times(band_tiles, 0.42) - 0.3 : 0;
  // Strands compete for the output's lines.
  const double scattering = strands.shift > 2 ? std::sqrt(times(args.m * args.n, 1.7e-4)) : 0;
  return std::max(memory_time(args), decoding) + scattering + times(waves, 2.4 + activations + sums);
}

bool wgmma_beats_panels(const Gpu& gpu, const Product4& args) {
  const int64_t inputs = args.m * args.k;
  const int64_t outputs = args.m * args.n;
  // With many rows it counts that no multiplying overlaps a tile's stores, and that the input leaves L2.
  const double fused = 1.44 + 0.87 * best_wgmma(gpu, args).time + times(outputs, 0.79e-6) + times(inputs, 0.14e-6) +
                       times(greater(inputs - (12 << 20), 0), 0.2e-6);
  const double panels = 4.72 + times(args.n * args.k, 0.99e-6 + times(args.m, 2.25e-9)) + times(outputs, 0.39e-6) +
                        times(inputs, 0.18e-6) + times(args.k, 0.6e-3);
  return fused < std::max(panels, 8.0);  // the host takes longer than that to start panels
}

bool strands_beat_panels(const Gpu& gpu, const Product4& args) {
  const int copies = Strands::of(args.k).input_copies();
  const auto copying = [&](int64_t count) { return copies > 1 ? 1.2 + times(count * args.m * args.k, 2 / 2.0e6) : 0; };
  const double fused = std::min(best_wgmma(gpu, args).time, mma_time(gpu, args, plan_mma(gpu, args)));
  const double decoding = copies > 1 ? 1.38e-6 : 1.0e-6;
  const double panels = 5.5 + times(args.n * args.k, decoding + std::max(0.5e-6, times(args.m, 2 / 720e6)));
  return fused + copying(copies) < panels + copying(2);
}

}  // namespace bnb::cuda
