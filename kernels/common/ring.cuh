// The mbarriers of a ring of buffers (9.0). Callers count the items that pass through the ring,
// and an item's number gives both its slot and the parity of its phase.
#pragma once

#include "common/warp.cuh"
#include "ptx/mbarrier.cuh"

namespace common {

template <int kSlots, ptx::Scope kScope = ptx::Scope::kBlock>
struct BarrierRing {
  ptx::Mbarrier slot[kSlots];

  DEVICE ptx::Mbarrier& operator[](u32 item) { return slot[item % kSlots]; }

  DEVICE void wait(u32 item) { ptx::wait<kScope>((*this)[item], item / kSlots % 2); }

  // Even a wait on a completed phase takes as long as a load. To hide that, issue try_wait early,
  // do other work, and then call the token's wait(), which blocks only if the early test failed.
  struct WaitToken {
    BarrierRing& ring;
    const u32 item;
    const bool is_complete;

    DEVICE void wait() const {
      if (!is_complete) ring.wait(item);
    }
  };

  DEVICE WaitToken try_wait(u32 item) {
    return {*this, item, ptx::test_wait<kScope>((*this)[item], item / kSlots % 2)};
  }

  // Waits for the item that last used this item's slot, as a producer does on an empty barrier. On
  // the first lap it returns at once.
  DEVICE void wait_for_predecessor(u32 item) { wait(item + kSlots); }
};

// Both barriers of a ring that one thread fills by TMA, and that kWarps warps read.
template <int kSlots, int kWarps>
struct Handover {
  BarrierRing<kSlots> full, empty;

  DEVICE void init() {
    for (int i = 0; i < kSlots; ++i)
      ptx::mbarrier_init(full[i], 1), ptx::mbarrier_init(empty[i], kWarps);
  }

  // Waits for the slot of `item`, and returns the barrier on which its loads count.
  DEVICE ptx::Mbarrier& start_filling(u32 item, int bytes) {
    empty.wait_for_predecessor(item);
    ptx::arrive_expecting(full[item], bytes);
    return full[item];
  }

  // The arrival can overtake earlier loads, so the warp must have used all that it loaded.
  DEVICE void release(u32 item) {
    __syncwarp();
    ptx::arrive(empty[item], lane() == 0);
  }
};

// For barriers that another block of the cluster signals.
template <int kSlots>
using ClusterRing = BarrierRing<kSlots, ptx::Scope::kCluster>;

}  // namespace common
