// The host version of kernels/ptx/counter.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline bool arrives_last(u32& counter, u32 count) {
  const u32 earlier = counter;
  counter = earlier >= count - 1 ? 0 : earlier + 1;
  return earlier == count - 1;
}

}  // namespace ptx
