// A thread writes one aligned unit of 16 bytes, wherever those come from.
#include "cuda/copy_rows.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/pending_run.cuh"

namespace bnb::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) copy_rows_kernel(CopyRows args, int lead_of_copy) {
  const int64_t size = args.output_rows * args.output_pitch;
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * 16;
  const int lead = blockIdx.y * lead_of_copy;
  const int64_t bytes = lesser(args.pitch, args.output_pitch);
  int64_t row = at / args.output_pitch;
  int64_t column = at - row * args.output_pitch - lead;
  const auto* input = static_cast<const uint8_t*>(args.input.data);
  uint8_t* to = static_cast<uint8_t*>(args.output.data) + blockIdx.y * size + at;
  await_previous_kernel();
  if (at >= size) return;

  Vector<uint32_t, 4> words{};
  if (row < args.rows && column >= 0 && column + 16 <= bytes) {
    PendingRun<1, true> run;
    run.load(input + row * args.pitch + column, input + args.rows * args.pitch);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = run.word(i);
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (row < args.rows && column >= 0 && column < bytes)
        words[i / 4] |= uint32_t{input[row * args.pitch + column]} << 8 * (i % 4);
      if (++column + lead == args.output_pitch) ++row, column = -lead;
    }
  }
  if (at + 16 > size) return store_ragged<16>(to, words, int(size - at));
  *reinterpret_cast<Vector<uint32_t, 4>*>(to) = words;
}

void launch_copies(Context& context, const CopyRows& args, int count, int lead) {
  const dim3 blocks(unsigned(ceil_div(args.output_rows * args.output_pitch, 16 * kThreads)), count);
  const bool early = use_gpu(context.device).overlaps_kernels();
  launch<copy_rows_kernel>(context, {.blocks = blocks, .threads = kThreads, .early = early}, args, lead);
}

}  // namespace

void copy_rows(Context& context, const CopyRows& args) { launch_copies(context, args, 1, 0); }

Buffer padded_copy(Context& context, CopyRows args, int copies, int lead) {
  args.output = context.allocate(context, copies * args.output_rows * args.output_pitch);
  launch_copies(context, args, copies, lead);
  return args.output;
}

}  // namespace bnb::cuda
