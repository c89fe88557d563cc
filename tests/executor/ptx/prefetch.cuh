// The host version of kernels/ptx/prefetch.cuh. It reads, so that the address is checked.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline void prefetch_sector_if(bool condition, const void* source) {
  if (condition) *static_cast<const volatile char*>(source);
}

}  // namespace ptx
