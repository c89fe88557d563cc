// Barriers for a ring of buffers, addressed by the number of the item that passes through (9.0).
#pragma once

#include "ptx/mbarrier.cuh"

namespace common {

template <int kSlots>
struct BarrierRing {
  ptx::Mbarrier slot[kSlots];

  DEVICE ptx::Mbarrier& operator[](u32 item) { return slot[item % kSlots]; }

  DEVICE void wait(u32 item) { ptx::wait((*this)[item], item / kSlots % 2); }

  // Even a wait that passes takes as long as a load. Asking ahead hides that behind other work.
  struct WaitToken {
    BarrierRing& ring;
    const u32 item;
    const bool has_ended;

    DEVICE void wait() const {
      if (!has_ended) ring.wait(item);
    }
  };

  DEVICE WaitToken try_wait(u32 item) {
    return {*this, item, ptx::test_wait((*this)[item], item / kSlots % 2)};
  }

  // Waits for the item that had this slot before; returns at once on the first lap.
  DEVICE void wait_for_predecessor(u32 item) { wait(item + kSlots); }
};

}  // namespace common
