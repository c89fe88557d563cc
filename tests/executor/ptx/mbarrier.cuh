// The host version of kernels/ptx/mbarrier.cuh.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/shared.cuh"

namespace ptx {

enum class Scope { kBlock, kCluster };

inline void mbarrier_init(Mbarrier& barrier, int arrivals) {
  executor::mbarrier_init(&barrier, arrivals);
}

inline void fence_mbarrier_init() {}

inline void arrive_at(int rank, Mbarrier& barrier, bool condition = true) {
  if (condition) executor::mbarrier_arrive(rank, &barrier, 0);
}

inline void arrive(Mbarrier& barrier, bool condition = true) { arrive_at(-1, barrier, condition); }

inline void arrive_expecting_at(int rank, Mbarrier& barrier, int bytes) {
  executor::mbarrier_arrive(rank, &barrier, bytes);
}

inline void arrive_expecting(Mbarrier& barrier, int bytes) {
  arrive_expecting_at(-1, barrier, bytes);
}

template <Scope kScope>
bool test_wait(Mbarrier& barrier, int parity) {
  return executor::mbarrier_is_complete(&barrier, parity, kScope == Scope::kCluster);
}

template <Scope kScope>
void wait(Mbarrier& barrier, int parity) {
  executor::mbarrier_wait(&barrier, parity, kScope == Scope::kCluster);
}

}  // namespace ptx
