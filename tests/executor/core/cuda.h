// The keywords and built-ins of CUDA that the kernels use. Included before a rendered source.
#pragma once

#include <math.h>
#include <stdlib.h>

#include "core/executor.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

#define threadIdx executor::thread_index()
#define blockIdx executor::block_index()
#define blockDim executor::block_size()
#define gridDim executor::grid_size()

inline void __syncthreads() { executor::sync_block(0, 0); }
inline void __syncwarp() { executor::sync_warp(); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = executor::shuffle(mask, bits, lane & 31);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, int(threadIdx.x % 32) ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline void sine_and_cosine(double x, float* sine, float* cosine) {
  *sine = sin(x), *cosine = cos(x);
}
// These are macros because the C library may declare the same names.
#define __expf expf
#define __sincosf sine_and_cosine
#define sincospif(x, ...) sine_and_cosine(M_PI*(x), __VA_ARGS__)
#define rsqrtf(x) (1.f / sqrtf(x))
