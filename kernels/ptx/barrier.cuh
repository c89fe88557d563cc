// Named barriers among some of a block's warps, and the election of one lane.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Barrier 0 belongs to __syncthreads. Warps in different roles arrive from different instructions,
// which the aligned form, bar.sync, does not allow.
template <int kBarrier, int kThreads>
DEVICE void sync_threads() {
  static_assert(0 < kBarrier && kBarrier < 16 && kThreads % 32 == 0);
  asm volatile("barrier.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

#if DRAGONRT_ARCH >= 90
// True in one lane of the warp. Unlike a test of the lane index, this tells ptxas that only one
// lane is active, so it does not wrap each TMA instruction that follows in a loop over the lanes.
DEVICE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}
#endif

}  // namespace ptx
