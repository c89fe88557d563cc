// Arithmetic that C++ has no name for, one instruction each.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Within two units in the last place.
DEVICE float exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// sum plus the products of the four signed bytes of a and b.
DEVICE int dp4a(int a, int b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

}  // namespace ptx
