// The host version of kernels/ptx/async_copy.cuh. A copy completes at once, so waits do nothing.
#pragma once

#include "ptx/shared.cuh"

namespace ptx {

inline void start_copy(void* target, const void* source, bool valid = true) {
  struct alignas(16) Words {
    u32 at[4];
  };
  *static_cast<Words*>(target) = valid ? *static_cast<const Words*>(source) : Words{};
}

inline void commit_copies() {}

template <int>
void wait_copies() {}

}  // namespace ptx
