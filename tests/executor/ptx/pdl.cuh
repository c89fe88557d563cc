// The host version of kernels/ptx/pdl.cuh. Kernels never overlap here; the executor only checks
// that a thread of a PDL launch has waited before it touches device memory.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline void wait_for_previous_kernel() { executor::wait_for_previous_kernel(); }
inline void outlast_previous_kernel() {}
inline void run_beside_previous_kernel() { executor::wait_for_previous_kernel(); }
inline void allow_next_kernel() {}
__attribute__((no_sanitize("thread"), noinline)) inline int peek(const int* source) {
  return *source;
}
inline void prefetch_to_l2(const void* source, int bytes) { executor::prefetch(source, bytes); }

}  // namespace ptx
