// Streams the S0 of a slot (log.cuh) to a block's threads, band by band. Config::kStages bands are
// copied ahead into shared memory, so that memory stays busy while the block does other work and
// no registers wait for it. With no stages, the threads load for themselves.
#pragma once

#include "gdn/pool/log.cuh"
#include "ptx/async_copy.cuh"

namespace gdn::logged {

template <class Config>
class Stream {
  using S = Shape<Config>;
  using Stage = typename Config::State[kBandRows][S::kColumns];
  static constexpr int kStages = Config::kStages;

  const Slot<Config>& slot;
  Stage* const stages;

  DEVICE Stage& stage_of(int band) const { return stages[u32(band) % max(kStages, 1)]; }

  DEVICE void start(int band) const {
    const char* source = reinterpret_cast<const char*>(slot.state[band * kBandRows]);
    char* target = reinterpret_cast<char*>(stage_of(band));
#pragma unroll
    for (int first = 0; first < sizeof(Stage); first += 16 * S::kThreads)
      ptx::start_copy(target + 16 * threadIdx.x + first, source + 16 * threadIdx.x + first);
  }

 public:
  static constexpr int kSharedBytes = kStages * sizeof(Stage);

  // Starts kStages groups of copies.
  DEVICE Stream(const Slot<Config>& slot, void* shared)
      : slot(slot), stages(static_cast<Stage*>(shared)) {
#pragma unroll
    for (int band = 0; band < kStages; ++band) {
      start(band);
      ptx::commit_copies();
    }
  }

  // The whole block takes the bands in order.
  DEVICE void take(Band& quads, int band) const {
    if constexpr (kStages == 0) {
      slot.load(quads, slot.state, band);
    } else {
      ptx::wait_copies<kStages - 1>();
      __syncthreads();
      slot.load(quads, stage_of(band), 0);
      if (kStages < S::kBands && band + kStages < S::kBands) {
        __syncthreads();
        start(band + kStages);
      }
      ptx::commit_copies();
    }
  }
};

}  // namespace gdn::logged
