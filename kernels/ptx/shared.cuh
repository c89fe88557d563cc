// The block's dynamic shared memory.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// The memory has the 1,024-byte alignment that swizzled tiles need, as long as the kernel declares
// no static shared memory.
template <class Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

}  // namespace ptx
