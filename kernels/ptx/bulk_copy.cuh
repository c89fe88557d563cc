// Asynchronous writes to shared memory that signal an mbarrier when they have landed (9.0).
#pragma once

#include "ptx/cluster.cuh"

namespace ptx {

// Copies contiguous bytes from device memory. The addresses and the size are multiples of 16.
DEVICE void load_bytes(void* target, const void* source, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// The same, multicast: the data and the barrier have the same offsets in each block of the mask.
DEVICE void multicast_bytes(void* target, const void* source, int bytes, Mbarrier& barrier,
                            u16 rank_mask) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(target)),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(shared_address(&barrier)),
      "h"(rank_mask)
      : "memory");
}

// Stores a float to block `rank`'s copy of `target`, and counts its four bytes on that block's copy
// of `barrier`. It needs no fence.
DEVICE void send_to(int rank, float& target, float value, Mbarrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   cluster_address(&target, rank)),
               "r"(__float_as_uint(value)), "r"(cluster_address(&barrier, rank))
               : "memory");
}

// Arrives on the barrier once all of this thread's earlier start_copy calls have landed.
DEVICE void arrive_after_copies(Mbarrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

}  // namespace ptx
