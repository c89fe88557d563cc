// The sigmoid and SiLU, with their derivatives.
#pragma once

#include "ptx/math.cuh"

namespace gdn {

template <bool kSilu>
DEVICE float activation(float x) {
  return __fdividef(kSilu ? x : 1.f, 1.f + __expf(-x));
}

template <bool kSilu>
struct Activated {
  float value, derivative;

  DEVICE explicit Activated(float x) {
    const float sigmoid = ptx::reciprocal(1.f + __expf(-x));
    value = kSilu ? x * sigmoid : sigmoid;
    derivative = fmaf(value, 1.f - sigmoid, kSilu ? sigmoid : 0.f);
  }
};

}  // namespace gdn
