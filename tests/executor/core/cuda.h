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
  return __builtin_bit_cast(
      T, executor::shuffle(mask, __builtin_bit_cast(uint32_t, value), lane & 31));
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

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
// Macros, because the C library may declare these names.
#define __expf expf
#define rsqrtf(x) (1.f / sqrtf(x))
