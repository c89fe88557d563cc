// mbarriers: barriers in shared memory (9.0). A phase completes when all its arrivals and all its
// expected bytes are in. The _at forms act on the barrier in the cluster's block `rank`.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/shared.cuh"

// At the cluster's scope, a release costs a device-wide fence and an acquire invalidates L1. So
// both sides are relaxed, and a wait then acquires shared memory alone, which costs nothing.
// CUDA 12.6 cannot say that, but its unqualified forms become the same machine instructions.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define DRAGONRT_CLUSTER ".relaxed.cluster"
#define DRAGONRT_ACQUIRE "fence.acquire.sync_restrict::shared::cluster.cluster;"
#else
#define DRAGONRT_CLUSTER ""
#define DRAGONRT_ACQUIRE ""
#endif

namespace ptx {

// Who may arrive on a barrier, or complete its bytes.
enum class Scope { kBlock, kCluster };

DEVICE void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

// Call this after the last mbarrier_init and before the cluster_sync that lets others use them.
DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The condition becomes a predicate instead of a branch, because ptxas may drain wgmma at a branch.
DEVICE void arrive(Mbarrier& barrier, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0;\n"
      "  @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(&barrier)),
      "r"(int(condition))
      : "memory");
}

// It publishes no store: data crosses between blocks by copies that signal the barrier themselves.
DEVICE void arrive_at(int rank, Mbarrier& barrier, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0;\n"
      "  @p mbarrier.arrive" DRAGONRT_CLUSTER
      ".shared::cluster.b64 _, [%0]; }" ::"r"(cluster_address(&barrier, rank)),
      "r"(int(condition))
      : "memory");
}

// Arrives, and adds `bytes` to the transaction count that the phase waits for.
DEVICE void arrive_expecting(Mbarrier& barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

DEVICE void arrive_expecting_at(int rank, Mbarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx" DRAGONRT_CLUSTER
               ".shared::cluster.b64 _, [%0], %1;" ::"r"(cluster_address(&barrier, rank)),
               "r"(bytes)
               : "memory");
}

// Tests, without blocking, whether the phase of this parity is complete. It has a load's latency.
template <Scope kScope>
DEVICE bool test_wait(Mbarrier& barrier, int parity) {
  int complete;
#define DRAGONRT_TEST_WAIT(scope, fence)                                          \
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity" scope                  \
               ".shared::cta.b64 p, [%1], %2;\n" fence " selp.b32 %0, 1, 0, p; }" \
               : "=r"(complete)                                                   \
               : "r"(shared_address(&barrier)), "r"(parity)                       \
               : "memory")
  if constexpr (kScope == Scope::kCluster) {
    DRAGONRT_TEST_WAIT(DRAGONRT_CLUSTER, DRAGONRT_ACQUIRE);
  } else {
    DRAGONRT_TEST_WAIT("", "");
  }
  return complete;
}

// Blocks until the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
template <Scope kScope>
DEVICE void wait(Mbarrier& barrier, int parity) {
#define DRAGONRT_WAIT(scope, fence)                                  \
  asm volatile(                                                      \
      "{ .reg .pred p;\n"                                            \
      "  again: mbarrier.try_wait.parity" scope                      \
      ".shared::cta.b64 p, [%0], %1;\n"                              \
      "  @!p bra again; " fence "}" ::"r"(shared_address(&barrier)), \
      "r"(parity)                                                    \
      : "memory")
  if constexpr (kScope == Scope::kCluster) {
    DRAGONRT_WAIT(DRAGONRT_CLUSTER, DRAGONRT_ACQUIRE);
  } else {
    DRAGONRT_WAIT("", "");
  }
}

}  // namespace ptx
