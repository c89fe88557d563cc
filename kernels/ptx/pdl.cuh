// Programmatic dependent launch, or PDL (9.0): a kernel may start while the previous one in its
// stream still runs. On older architectures kernels never overlap, and these functions do nothing.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Returns once the previous kernel has ended and its writes are visible. Until then, a kernel
// launched with PDL must not load or store device memory; it may only prefetch.
DEVICE void wait_for_previous_kernel() {
#if DRAGONRT_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Replaces that wait in a warp that needs nothing from the previous kernel and runs concurrently
// with it. The previous kernel must have made its own wait before allowing this one to start, so
// that all earlier kernels have ended. The fence drops what L1 may still hold from before then.
// CUDA 12.6 has only the slower form, which also releases.
DEVICE void run_beside_previous_kernel() {
#if DRAGONRT_ARCH >= 90 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.gpu;" ::: "memory");
#elif DRAGONRT_ARCH >= 90
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

// A concurrent kernel calls this at its end, so that the next kernel's wait covers the previous one
// too. Only the last block waits, and the others make room for those that have yet to start.
DEVICE void outlast_previous_kernel() {
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}

// The next kernel may start once every block has called this or ended.
DEVICE void allow_next_kernel() {
#if DRAGONRT_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Loads a word before the wait. The previous kernel may be about to change it, so it may only steer
// a prefetch. It passes L1, where it would stay stale.
DEVICE int peek(const int* source) {
  int word;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(word) : "l"(__cvta_generic_to_global(source)));
  return word;
}

// This is safe before the wait, because the previous kernel's writes go through L2, which therefore
// holds nothing stale. The address and the size are multiples of 16.
DEVICE void prefetch_to_l2(const void* source, int bytes) {
#if DRAGONRT_ARCH >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(source)),
               "r"(bytes)
               : "memory");
#endif
}

}  // namespace ptx
