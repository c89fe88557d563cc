// A lane's own prefetch. pdl.cuh has the one for whole ranges.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Asks L2 for the sector of 32 bytes around an address. No register waits for it.
DEVICE void prefetch_sector_if(bool condition, const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(int(condition)),
      "l"(__cvta_generic_to_global(source)));
}

}  // namespace ptx
