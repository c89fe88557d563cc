// The host version of kernels/ptx/tma.cuh.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/shared.cuh"

namespace ptx {

struct Coordinates {
  int at[5];
};

inline void fence_async_proxy() {}
inline void prefetch_tensor_map(const TensorMap&) {}
inline void prefetch_box(const TensorMap&, Coordinates) {}
inline void wait_stores_read() {}

inline void load_box(void* target, const TensorMap& map, Coordinates corner, Mbarrier& barrier) {
  executor::load_box(-1, target, &map, corner.at, &barrier);
}

inline void multicast_box(void* target, const TensorMap& map, Coordinates corner, Mbarrier& barrier,
                          u16 rank_mask) {
  for (int rank = 0; rank < 16; ++rank) {
    if (rank_mask >> rank & 1) executor::load_box(rank, target, &map, corner.at, &barrier);
  }
}

inline void store_box(const TensorMap& map, Coordinates corner, const void* source) {
  executor::store_box(&map, corner.at, source);
}

inline void copy_to_block(int rank, const void* source, int bytes, Mbarrier& barrier) {
  executor::mirror(rank, source, bytes, &barrier);
}

}  // namespace ptx
