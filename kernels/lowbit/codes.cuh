// Scales, and the rounding of a number to its integer code.
#pragma once

#include "ptx/math.cuh"

namespace lowbit {

constexpr float kMinScale = 1e-8f;

// A scale is either in device memory or, if `pointer` is null, passed by value from the host.
struct Scale {
  const float* pointer;
  float value;

  DEVICE float load() const { return pointer ? *pointer : value; }
};

// The bits of |x|. As integers they keep the order of the magnitudes and put NaN above infinity, so
// their maximum propagates a NaN, which fmaxf would drop.
DEVICE u32 magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

// Raises a scale to at least kMinScale. Unlike fmaxf, this keeps a NaN.
DEVICE float clamp_scale(float scale) { return scale < kMinScale ? kMinScale : scale; }

// Rounds x / scale and clamps it to [-limit, limit]. Ties round away from zero, and NaN gives 0.
DEVICE i8 nearest_code(float x, float scale, float limit) {
  const float rounded = roundf(ptx::divide(x, scale));
  return rounded != rounded ? 0 : int(fminf(fmaxf(rounded, -limit), limit));
}

}  // namespace lowbit
