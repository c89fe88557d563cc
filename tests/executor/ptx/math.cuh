// The host version of kernels/ptx/math.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline float exp2(float x) { return exp2f(x); }

}  // namespace ptx
