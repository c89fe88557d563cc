// Barriers among some of a block's warps.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Barrier 0 belongs to __syncthreads.
template <int kBarrier, int kThreads>
DEVICE void sync_threads() {
  static_assert(0 < kBarrier && kBarrier < 16 && kThreads % 32 == 0);
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

}  // namespace ptx
