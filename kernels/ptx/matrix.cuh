// ldmatrix, stmatrix and movmatrix: a warp moves four 8 x 8 matrices of 16-bit elements. Lane l
// gives the address of row l % 8 of matrix l / 8, and pair i of an Operand belongs to matrix i. The
// transposing forms transpose each 8 x 8 matrix on its own.
#pragma once

#include "ptx/shared.cuh"

namespace ptx {

DEVICE Operand load_matrices(const void* row) {
  Operand x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.pair[0]), "=r"(x.pair[1]), "=r"(x.pair[2]), "=r"(x.pair[3])
               : "r"(shared_address(row))
               : "memory");
  return x;
}

DEVICE Operand load_matrices_transposed(const void* row) {
  Operand x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.pair[0]), "=r"(x.pair[1]), "=r"(x.pair[2]), "=r"(x.pair[3])
               : "r"(shared_address(row))
               : "memory");
  return x;
}

DEVICE Operand transpose_matrices(const Operand& x) {
  Operand transposed;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(transposed.pair[i])
                 : "r"(x.pair[i]));
  }
  return transposed;
}

#if DRAGONRT_ARCH >= 90
DEVICE void store_matrices(void* row, const Operand& x) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(x.pair[0]), "r"(x.pair[1]), "r"(x.pair[2]), "r"(x.pair[3])
      : "memory");
}

DEVICE void store_matrices_transposed(void* row, const Operand& x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(x.pair[0]), "r"(x.pair[1]), "r"(x.pair[2]), "r"(x.pair[3])
               : "memory");
}
#endif

}  // namespace ptx
