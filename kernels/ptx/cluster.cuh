// Thread block clusters: their barrier, and addresses in distributed shared memory (9.0).
#pragma once

#include "ptx/shared.cuh"

namespace ptx {

// A barrier for every thread of the cluster. The arrival is relaxed and so orders no memory
// accesses, because a release would cost a device-wide fence.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
}

// The address that corresponds to `pointer` in the shared memory of block `rank`.
DEVICE u32 cluster_address(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

}  // namespace ptx
