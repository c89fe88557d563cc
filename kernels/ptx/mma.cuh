// mma.sync: a warp's tensor-core product (8.0).
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// clang-format off
#define PTX_MMA(name, constraint)                                                              \
  asm volatile("mma.sync.aligned." name " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])        \
               : "r"(left.pair[0]), "r"(left.pair[1]), "r"(left.pair[2]), "r"(left.pair[3]),   \
                 "r"(right.pair[2 * half]), "r"(right.pair[2 * half + 1]))
// clang-format on

// sum + left * right for a 16 x 16 result, with k = 16 for 16-bit elements and 32 for int8. Pairs 0
// and 1 of `right` hold the first and the last 16 bytes of column lane / 4, and pairs 2 and 3 those
// of column lane / 4 + 8. transpose_matrices and load_matrices_transposed put a 16-bit block into
// that layout.
template <class Element>
DEVICE Sums<SumOf<Element>> mma(const Operand& left, const Operand& right,
                                Sums<SumOf<Element>> sum = {}) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto* d = sum.value + 4 * half;
    if constexpr (kSame<Element, Half>) {
      PTX_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    } else if constexpr (kSame<Element, BFloat16>) {
      PTX_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    } else {
      PTX_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
    }
  }
  return sum;
}

#undef PTX_MMA

// sum + left * diag(right, right), where `right` is an 8 x 8 matrix of bfloat16.
DEVICE Accumulator mma_diagonal(const Operand& left, u32 right, Accumulator sum) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* d = sum.value + 4 * half;
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(left.pair[2 * half]), "r"(left.pair[2 * half + 1]), "r"(right));
  }
  return sum;
}

}  // namespace ptx
