// The host version of kernels/ptx/mma.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline Accumulator mma(const Operand& left, const Operand& right, Accumulator sum = {}) {
  executor::mma(sum.value, left.pair, right.pair, false);
  return sum;
}

}  // namespace ptx
