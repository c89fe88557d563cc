// The host version of kernels/ptx/math.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline float exp2(float x) { return exp2f(x); }

inline float reciprocal(float x) { return 1.f / x; }
inline float multiply(float a, float b) { return a * b; }
inline float divide(float a, float b) { return a / b; }

inline int dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum = u32(sum) + i8(a >> shift) * i8(b >> shift);
  return sum;
}

inline float max_or_nan(float x, float least) { return x < least ? least : x; }

}  // namespace ptx
