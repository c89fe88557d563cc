// The host version of kernels/ptx/matrix.cuh.
#pragma once

#include "ptx/shared.cuh"

namespace ptx {

inline Operand load_matrices(const void* row) {
  Operand x;
  executor::load_matrices(x.pair, row, false);
  return x;
}

inline Operand load_matrices_transposed(const void* row) {
  Operand x;
  executor::load_matrices(x.pair, row, true);
  return x;
}

inline Operand transpose_matrices(const Operand& x) {
  Operand transposed;
  executor::transpose_matrices(transposed.pair, x.pair);
  return transposed;
}

#if DRAGONRT_ARCH >= 90
inline void store_matrices(void* row, const Operand& x) {
  executor::store_matrices(row, x.pair, false);
}

inline void store_matrices_transposed(void* row, const Operand& x) {
  executor::store_matrices(row, x.pair, true);
}
#endif

}  // namespace ptx
