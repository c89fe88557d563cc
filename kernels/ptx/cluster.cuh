// Blocks of one cluster (9.0).
#pragma once

#include "ptx/shared.cuh"

namespace ptx {

// Every thread of every block. It orders no memory, which would cost a device-wide fence.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of block `rank`.
DEVICE u32 cluster_address(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

}  // namespace ptx
