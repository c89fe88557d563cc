// A warp's tensor-core product (8.0).
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// sum + left * right for 16 x 16 blocks of Half. `right` has been through transpose_matrices or
// load_matrices_transposed.
DEVICE Accumulator mma(const Operand& left, const Operand& right, Accumulator sum = {}) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* d = sum.value + 4 * half;
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(left.pair[0]), "r"(left.pair[1]), "r"(left.pair[2]), "r"(left.pair[3]),
          "r"(right.pair[2 * half]), "r"(right.pair[2 * half + 1]));
  }
  return sum;
}

}  // namespace ptx
