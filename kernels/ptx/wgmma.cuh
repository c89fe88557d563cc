// A warpgroup's asynchronous tensor-core products (9.0a): 64 rows, 16 terms an instruction.
// Warp w holds rows 16w to 16w + 15; accumulator j holds columns 16j to 16j + 15.
// Operands in shared memory are named by descriptors; see common/tile.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// After writing registers that the next products use.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once only the newest kPending groups are still running.
template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that a product runs on after its instruction. Pinning registers
// before a fence and after a wait keeps it from moving their arithmetic into the product.
template <int kBlocks>
DEVICE void pin(Accumulator (&blocks)[kBlocks]) {
#pragma unroll
  for (int i = 0; i < 8 * kBlocks; ++i)
    asm volatile("" : "+f"(blocks[i / 8].value[i % 8])::"memory");
}

template <int kBlocks>
DEVICE void pin(Operand (&blocks)[kBlocks]) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i)
    asm volatile("" : "+r"(blocks[i / 4].pair[i % 4])::"memory");
}

// clang-format off
#define PTX_BLOCK(d) "+f"(d.value[0]), "+f"(d.value[1]), "+f"(d.value[2]), "+f"(d.value[3]), \
                     "+f"(d.value[4]), "+f"(d.value[5]), "+f"(d.value[6]), "+f"(d.value[7])
#define PTX_FOUR_BLOCKS(d, j) PTX_BLOCK(d[j]), PTX_BLOCK(d[j + 1]), PTX_BLOCK(d[j + 2]), PTX_BLOCK(d[j + 3])
#define PTX_LEFT(a) "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3])
#define PTX_FIRST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                     "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define PTX_NEXT_32 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                    "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
// The element type is part of the instruction's name, which must be a string literal.
#define PTX_WGMMA(shape, ...)                                                        \
  if constexpr (kSame<Element, Half>) {                                              \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__);   \
  } else {                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  }

// sum (+)= left * right^T, 64 columns, both operands in shared memory.
template <class Element, bool kAdd>
DEVICE void wgmma_nt(Accumulator (&sum)[4], u64 left, u64 right) {
  PTX_WGMMA("m64n64k16", "{" PTX_FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;"
            : PTX_FOUR_BLOCKS(sum, 0) : "l"(left), "l"(right), "n"(int(kAdd)))
}

// sum (+)= left * right^T, 64 columns, left in registers.
template <class Element, bool kAdd>
DEVICE void wgmma_nt(Accumulator (&sum)[4], const Operand& left, u64 right) {
  PTX_WGMMA("m64n64k16", "{" PTX_FIRST_32 "}, {%32,%33,%34,%35}, %36, %37, 1, 1, 0;"
            : PTX_FOUR_BLOCKS(sum, 0) : PTX_LEFT(left), "l"(right), "n"(int(kAdd)))
}

// sum += left * right, 128 columns, left in registers.
template <class Element>
DEVICE void wgmma_nn(Accumulator (&sum)[8], const Operand& left, u64 right) {
  PTX_WGMMA("m64n128k16", "{" PTX_FIRST_32 "," PTX_NEXT_32 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
            : PTX_FOUR_BLOCKS(sum, 0), PTX_FOUR_BLOCKS(sum, 4) : PTX_LEFT(left), "l"(right))
}
// clang-format on

#undef PTX_BLOCK
#undef PTX_FOUR_BLOCKS
#undef PTX_LEFT
#undef PTX_FIRST_32
#undef PTX_NEXT_32
#undef PTX_WGMMA

}  // namespace ptx
