// wgmma: a warpgroup's asynchronous tensor-core products (9.0a).
//
// An instruction has m = 64, and k = 16 for 16-bit elements or 32 for int8. Warp w holds rows 16w
// to 16w + 15, and accumulator j holds columns 16j to 16j + 15. Operands in shared memory are given
// by descriptors; see common/tile.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Needed between writing registers and the products that use them.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the newest kPending groups are still in flight.
template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that a wgmma keeps using its registers after it has issued. Pinning
// them before the fence and after the wait keeps other arithmetic on them out of that interval.
template <int kBlocks>
DEVICE void pin(Accumulator (&blocks)[kBlocks]) {
#pragma unroll
  for (int i = 0; i < 8 * kBlocks; ++i)
    asm volatile("" : "+f"(blocks[i / 8].value[i % 8])::"memory");
}

template <int kBlocks>
DEVICE void pin(Sums<int> (&blocks)[kBlocks]) {
#pragma unroll
  for (int i = 0; i < 8 * kBlocks; ++i)
    asm volatile("" : "+r"(blocks[i / 8].value[i % 8])::"memory");
}

template <int kBlocks>
DEVICE void pin(Operand (&blocks)[kBlocks]) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i)
    asm volatile("" : "+r"(blocks[i / 4].pair[i % 4])::"memory");
}

// Pinning a scalar also fixes where it is computed: the compiler can neither hoist nor sink it.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(int& x) { asm volatile("" : "+r"(x)::"memory"); }

// The instruction lists every register, and its text must be a string literal, so macros build it.
// clang-format off
#define PTX_BLOCK(c, d) c(d.value[0]), c(d.value[1]), c(d.value[2]), c(d.value[3]), \
                        c(d.value[4]), c(d.value[5]), c(d.value[6]), c(d.value[7])
#define PTX_16(c, j) PTX_BLOCK(c, sum[j])
#define PTX_64(c, j) PTX_16(c, j), PTX_16(c, j + 1), PTX_16(c, j + 2), PTX_16(c, j + 3)
#define PTX_128(c, j) PTX_64(c, j), PTX_64(c, j + 4)
#define PTX_256(c, j) PTX_128(c, j), PTX_128(c, j + 8)
#define PTX_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define PTX_NAMES_64 PTX_NAMES_16 \
  ",%8,%9,%10,%11,%12,%13,%14,%15" \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define PTX_NAMES_128 PTX_NAMES_64 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PTX_NAMES_256 PTX_NAMES_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define PTX_LEFT "r"(left.pair[0]), "r"(left.pair[1]), "r"(left.pair[2]), "r"(left.pair[3])
#define PTX_SHARED "l"(left), "l"(right), "n"(int(kAdd)), "n"(int(kLeftTransposed)), "n"(int(kRightTransposed))

#define PTX_ISSUE(columns, types, constraint, operands, ...)                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns types " {" PTX_NAMES_##columns "}, " \
               operands ";" : PTX_##columns(constraint, 0) : __VA_ARGS__)
// `flags` scale and transpose the operands, which only the floating-point forms can.
#define PTX_WGMMA(columns, operands, flags, ...)                                \
  if constexpr (16 * kBlocks != columns) {                                      \
  } else if constexpr (kSame<Element, Half>) {                                  \
    PTX_ISSUE(columns, "k16.f32.f16.f16", "+f", operands flags, __VA_ARGS__);   \
  } else if constexpr (kSame<Element, BFloat16>) {                              \
    PTX_ISSUE(columns, "k16.f32.bf16.bf16", "+f", operands flags, __VA_ARGS__); \
  } else {                                                                      \
    PTX_ISSUE(columns, "k32.s32.s8.s8", "+r", operands, __VA_ARGS__);           \
  }

// sum (+)= left * right^T, both in shared memory. A 16-bit operand may be stored transposed.
template <class Element, bool kAdd, bool kLeftTransposed = false, bool kRightTransposed = false, int kBlocks>
DEVICE void wgmma_nt(Sums<SumOf<Element>> (&sum)[kBlocks], u64 left, u64 right) {
  static_assert(kBlocks == 4 || kBlocks == 8 || kBlocks == 16);
  PTX_WGMMA(64, "%32, %33, %34", ", 1, 1, %35, %36", PTX_SHARED)
  PTX_WGMMA(128, "%64, %65, %66", ", 1, 1, %67, %68", PTX_SHARED)
  PTX_WGMMA(256, "%128, %129, %130", ", 1, 1, %131, %132", PTX_SHARED)
}

// sum (+)= left * right^T, or left * right with kPlain. The left operand is in registers.
template <class Element, bool kAdd, bool kPlain, int kBlocks>
DEVICE void wgmma(Accumulator (&sum)[kBlocks], const Operand& left, u64 right) {
  static_assert(kBlocks == 1 || kBlocks == 4 || kBlocks == 8 || kBlocks == 16);
  PTX_WGMMA(16, "{%8,%9,%10,%11}, %12, %13", ", 1, 1, %14", PTX_LEFT, "l"(right), "n"(int(kAdd)), "n"(int(kPlain)))
  PTX_WGMMA(64, "{%32,%33,%34,%35}, %36, %37", ", 1, 1, %38", PTX_LEFT, "l"(right), "n"(int(kAdd)), "n"(int(kPlain)))
  PTX_WGMMA(128, "{%64,%65,%66,%67}, %68, %69", ", 1, 1, %70", PTX_LEFT, "l"(right), "n"(int(kAdd)), "n"(int(kPlain)))
  PTX_WGMMA(256, "{%128,%129,%130,%131}, %132, %133", ", 1, 1, %134", PTX_LEFT, "l"(right), "n"(int(kAdd)), "n"(int(kPlain)))
}
// clang-format on

}  // namespace ptx
