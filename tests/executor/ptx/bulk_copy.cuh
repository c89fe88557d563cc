// The host version of kernels/ptx/bulk_copy.cuh.
#pragma once

#include "ptx/mbarrier.cuh"

namespace ptx {

inline void load_bytes(void* target, const void* source, int bytes, Mbarrier& barrier) {
  executor::deliver_bytes(-1, target, source, bytes, &barrier);
}

inline void multicast_bytes(void* target, const void* source, int bytes, Mbarrier& barrier,
                            u16 rank_mask) {
  for (int rank = 0; rank < 16; ++rank) {
    if (rank_mask >> rank & 1) executor::deliver_bytes(rank, target, source, bytes, &barrier);
  }
}

inline void send_to(int rank, float& target, float value, Mbarrier& barrier) {
  executor::deliver_float(rank, &target, value, &barrier);
}

inline void arrive_after_copies(Mbarrier& barrier) { arrive(barrier); }

}  // namespace ptx
