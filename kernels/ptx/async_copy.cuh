// cp.async: a thread's asynchronous copies from device memory to shared memory (8.0).
#pragma once

#include "ptx/shared.cuh"

namespace ptx {

// Copies 16 bytes. If `valid` is false it writes zeros and does not read the source.
DEVICE void start_copy(void* target, const void* source, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(__cvta_generic_to_global(source)), "r"(valid ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the thread's newest kPending groups are still in flight.
template <int kPending>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace ptx
