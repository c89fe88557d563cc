// Special functions in one instruction each.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Within two units in the last place.
DEVICE float exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace ptx
