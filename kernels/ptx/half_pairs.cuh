// Arithmetic on two Halves that share a register (8.0). Subnormal numbers are kept.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

DEVICE u32 multiply_half_pairs(u32 a, u32 b) {
  u32 product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// max(|a|, |b|) for each of the two. A NaN counts only if both are NaN.
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  u32 larger;
  asm("{ .reg .b32 a, b; abs.f16x2 a, %1; abs.f16x2 b, %2; max.f16x2 %0, a, b; }"
      : "=r"(larger)
      : "r"(a), "r"(b));
  return larger;
}

}  // namespace ptx
