// Hopper's asynchronous instructions: the tensor copy engine, its barriers, and wgmma.
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"

namespace bnb::cuda {

// A row-major matrix, copied in boxes whose rows are `box_bytes` long and swizzled. Outside it, zeros are read. Without
// a `pitch` its rows leave no gaps.
CUtensorMap describe_matrix(const void* data, int64_t rows, int64_t row_bytes, int box_rows, int box_bytes,
                            int64_t pitch = 0);

// Where the copy engine puts byte `offset` of a box.
template <int kBoxBytes>
__device__ __forceinline__ uint32_t swizzle(uint32_t offset) {
  return offset ^ (offset >> 3 & (kBoxBytes - 16));
}

class Barrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{\n .reg .pred done;\n retry:\n mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        " @!done bra retry;\n}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// A position in a ring of stages.
template <int kStages>
struct Ring {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int count = 1) {
    if ((stage += count) < kStages) return;
    stage -= kStages;
    parity ^= 1;
  }
};

// Lets the copy engine see what this thread wrote to shared memory, barriers included.
__device__ __forceinline__ void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for global memory.
__device__ __forceinline__ void publish_all_to_async_units() { asm volatile("fence.proxy.async;" ::: "memory"); }

__device__ __forceinline__ void prefetch_description(const CUtensorMap& matrix) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&matrix));
}

__device__ __forceinline__ void copy_box(void* to, const CUtensorMap& matrix, int row, int byte, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(shared_address(to)),
      "l"(&matrix), "r"(byte), "r"(row), "r"(shared_address(&arrived))
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& matrix, int row, int byte) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&matrix), "r"(byte), "r"(row));
}

// A barrier of kThreads, of which those that only signal do not wait.
template <int kThreads>
__device__ __forceinline__ void signal_ready() {
  asm volatile("bar.arrive 1, %0;" ::"n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void wait_until_ready() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void sync_math() {
  asm volatile("bar.sync 2, %0;" ::"n"(kThreads) : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes an operand: rows of 128 bytes along k, as copy_box swizzled them.
__device__ __forceinline__ uint64_t operand_at(uint32_t shared) {
  constexpr uint64_t swizzle_128 = uint64_t{1} << 62;
  constexpr uint64_t eight_rows_apart = uint64_t{1024 / 16} << 32;
  return swizzle_128 | eight_rows_apart | 1 << 16 | (shared & 0x3ffff) / 16;
}

__device__ __forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving a register's uses across the asynchronous instructions around this.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(int (&registers)[kCount]) {
#pragma unroll
  for (int& value : registers) asm volatile("" : "+r"(value)::"memory");
}

// clang-format off
#define BNB_D4(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define BNB_D8(c, i) BNB_D4(c, i), BNB_D4(c, (i) + 4)
#define BNB_D16(c, i) BNB_D8(c, i), BNB_D8(c, (i) + 8)
#define BNB_D24(c, i) BNB_D16(c, i), BNB_D8(c, (i) + 16)
#define BNB_D32(c, i) BNB_D16(c, i), BNB_D16(c, (i) + 16)
#define BNB_D48(c, i) BNB_D32(c, i), BNB_D16(c, (i) + 32)
#define BNB_D64(c, i) BNB_D32(c, i), BNB_D32(c, (i) + 32)
#define BNB_D72(c, i) BNB_D64(c, i), BNB_D8(c, (i) + 64)
#define BNB_D96(c, i) BNB_D64(c, i), BNB_D32(c, (i) + 64)
#define BNB_D128(c, i) BNB_D64(c, i), BNB_D64(c, (i) + 64)
#define BNB_TENS(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define BNB_TO9 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define BNB_TO29 BNB_TO9 BNB_TENS(1) BNB_TENS(2)
#define BNB_TO39 BNB_TO29 BNB_TENS(3)
#define BNB_TO59 BNB_TO39 BNB_TENS(4) BNB_TENS(5)
#define BNB_TO89 BNB_TO59 BNB_TENS(6) BNB_TENS(7) BNB_TENS(8)
#define BNB_TO119 BNB_TO89 BNB_TENS(9) BNB_TENS(10) BNB_TENS(11)
// For each width: its list of sums, their operands, and the numbers of the five operands that follow them.
#define BNB_WIDTHS(X)                                                                                      \
  X(16, "%0,%1,%2,%3,%4,%5,%6,%7", BNB_D8, 8, 9, 10, 11, 12);                                              \
  X(32, BNB_TO9 ",%10,%11,%12,%13,%14,%15", BNB_D16, 16, 17, 18, 19, 20);                                  \
  X(48, BNB_TO9 BNB_TENS(1) ",%20,%21,%22,%23", BNB_D24, 24, 25, 26, 27, 28);                              \
  X(64, BNB_TO29 ",%30,%31", BNB_D32, 32, 33, 34, 35, 36);                                                 \
  X(96, BNB_TO39 ",%40,%41,%42,%43,%44,%45,%46,%47", BNB_D48, 48, 49, 50, 51, 52);                         \
  X(128, BNB_TO59 ",%60,%61,%62,%63", BNB_D64, 64, 65, 66, 67, 68);                                        \
  X(144, BNB_TO59 BNB_TENS(6) ",%70,%71", BNB_D72, 72, 73, 74, 75, 76);                                    \
  X(192, BNB_TO89 ",%90,%91,%92,%93,%94,%95", BNB_D96, 96, 97, 98, 99, 100);                               \
  X(256, BNB_TO119 ",%120,%121,%122,%123,%124,%125,%126,%127", BNB_D128, 128, 129, 130, 131, 132)
#define BNB_WGMMA_OF(type, n, sums, D, a0, a1, a2, a3, b0)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums "}, {%" #a0 ",%"  \
               #a1 ",%" #a2 ",%" #a3 "}, %" #b0 ", 1, 1, 1, 0;"                                            \
               : D("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define BNB_WGMMA(n, ...)                                                                                  \
  if constexpr (kRows == n && std::is_same_v<T, half>) BNB_WGMMA_OF("f16", n, __VA_ARGS__);                \
  if constexpr (kRows == n && !std::is_same_v<T, half>) BNB_WGMMA_OF("bf16", n, __VA_ARGS__)
#define BNB_WGMMA_INT8(n, sums, D, a0, b0, ...)                                                            \
  if constexpr (kRows == n)                                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" sums "}, %" #a0 ", %" #b0 ", 1;"   \
               : D("+r", 0) : "l"(a), "l"(b))

// d[64, kRows] += a[64, 16] @ b[kRows, 16].T. kRows is one of the widths above.
template <class T, int kRows>
__device__ __forceinline__ void wgmma(float* d, const uint32_t (&a)[4], uint64_t b) {
  BNB_WIDTHS(BNB_WGMMA);
}

// d[64, kRows] += a[64, 32] @ b[kRows, 32].T, with both in shared memory.
template <int kRows>
__device__ __forceinline__ void wgmma_int8(int* d, uint64_t a, uint64_t b) {
  BNB_WIDTHS(BNB_WGMMA_INT8);
}
// clang-format on

}  // namespace bnb::cuda
