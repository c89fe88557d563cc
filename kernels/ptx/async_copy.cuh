// Copies from device memory to shared memory that a thread starts and need not wait for (8.0).
#pragma once

#include "ptx/shared.cuh"

namespace ptx {

// Sixteen bytes, or zeros if the source is not `real`; it is then not read.
DEVICE void start_copy(void* target, const void* source, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(__cvta_generic_to_global(source)), "r"(real ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once only the thread's newest kPending groups are still under way.
template <int kPending>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace ptx
