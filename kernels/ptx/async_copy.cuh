// cp.async: a thread's asynchronous copies from device memory to shared memory. Before 8.0 a
// copy is a load and a store, and the waits do nothing.
#pragma once

#include "ptx/shared.cuh"

namespace ptx {

// Copies 16 bytes. If `valid` is false it writes zeros and does not read the source.
DEVICE void start_copy(void* target, const void* source, bool valid = true) {
#if DRAGONRT_ARCH >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(__cvta_generic_to_global(source)), "r"(valid ? 16 : 0)
               : "memory");
#else
  struct alignas(16) Words {
    u32 at[4];
  };
  *static_cast<Words*>(target) = valid ? *static_cast<const Words*>(source) : Words{};
#endif
}

DEVICE void commit_copies() {
#if DRAGONRT_ARCH >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the thread's newest kPending groups are still in flight.
template <int kPending>
DEVICE void wait_copies() {
#if DRAGONRT_ARCH >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace ptx
