// Scales, and the step from a number to its code.
#pragma once

#include "ptx/math.cuh"

namespace lowbit {

constexpr float kSmallestScale = 1e-8f;

// A number that came from Python, or one that stays on the device.
struct Scale {
  const float* pointer;
  float value;

  DEVICE float load() const { return pointer ? *pointer : value; }
};

// As integers, magnitudes keep their order, and NaN comes after infinity; fmaxf would drop it.
DEVICE u32 magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

// A NaN passes.
DEVICE float at_least_smallest(float scale) {
  return scale < kSmallestScale ? kSmallestScale : scale;
}

// Ties go away from zero, and NaN to 0.
DEVICE i8 nearest_code(float x, float scale, float limit) {
  const float rounded = roundf(ptx::divide(x, scale));
  return rounded != rounded ? 0 : int(fminf(fmaxf(rounded, -limit), limit));
}

}  // namespace lowbit
