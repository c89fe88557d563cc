// Control over the order in which ptxas issues instructions.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// ptxas moves nothing across this, so it cannot start more work than it has registers for. The
// instruction only signals a profiler's counter.
DEVICE void stop_reordering() { asm volatile("pmevent 0;"); }

}  // namespace ptx
