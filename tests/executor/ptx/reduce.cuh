// The host version of kernels/ptx/reduce.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline u32 max_over_warp(u32 x) {
  for (int distance = 1; distance < 32; distance *= 2) {
    x = max(x, __shfl_xor_sync(0xffffffff, x, distance));
  }
  return x;
}

}  // namespace ptx
