// The host version of kernels/ptx/shared.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(executor::dynamic_shared());
}

inline u32 shared_address(const void* pointer) { return executor::shared_address(pointer); }

}  // namespace ptx
