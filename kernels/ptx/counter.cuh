// A counter in device memory, by which the blocks of a kernel learn which of them finishes last.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// True for the last of `count` threads to arrive. That one then sees all that the others wrote, or
// saw through a barrier, before they arrived. The counter starts at zero, and ends there.
DEVICE bool arrives_last(u32& counter, u32 count) {
  u32 earlier;
  asm volatile(
#if DRAGONRT_ARCH >= 70
      "atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
#else
      "membar.gl; atom.global.inc.u32 %0, [%1], %2; membar.gl;"
#endif
      : "=r"(earlier)
      : "l"(__cvta_generic_to_global(&counter)), "r"(count - 1)
      : "memory");
  return earlier == count - 1;
}

}  // namespace ptx
