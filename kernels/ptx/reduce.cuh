// redux.sync: a reduction over the warp in one instruction (8.0).
#pragma once

#include "ptx/types.cuh"

namespace ptx {

DEVICE u32 max_over_warp(u32 x) {
  u32 largest;
  asm volatile("redux.sync.max.u32 %0, %1, 0xffffffff;" : "=r"(largest) : "r"(x));
  return largest;
}

}  // namespace ptx
