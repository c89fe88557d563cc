// Arithmetic instructions that plain C++ cannot ask for.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Accurate to two units in the last place. Subnormal results are flushed to zero.
DEVICE float exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Accurate to one unit in the last place. Subnormal numbers are flushed to zero.
DEVICE float reciprocal(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

// Unlike fmaxf, it passes on a NaN in x.
DEVICE float max_or_nan(float x, float least) {
#if DRAGONRT_ARCH >= 80
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(least));
  return x;
#else
  return x < least ? least : x;
#endif
}

// multiply and divide keep subnormal numbers, which CuPy's -ftz would flush, and are never fused.
DEVICE float multiply(float a, float b) {
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

DEVICE float divide(float a, float b) {
  float quotient;
  asm("div.rn.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

// Adds to `sum` the dot product of a and b, each taken as four signed bytes.
DEVICE int dp4a(int a, int b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

}  // namespace ptx
