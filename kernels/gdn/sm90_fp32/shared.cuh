// The shared memory of scan.cuh and the barriers that pass it between the roles.
//
//     barrier        arrivals                                          waited on by
//     loaded         bytes of keys and record; each loading lane's v   carry
//     stage_free     each carrying thread; each such warp of the other load
//     output_ready   each carrying thread                              finish
//     output_free    each lane of the finishing warp                   carry
//     squares_sent   bytes of the other block's sums                   finish
#pragma once

#include "common/ring.cuh"
#include "gdn/sm90_fp32/prepared.cuh"

namespace gdn::sm90_fp32::scan {

constexpr int kBlocks = 2, kColumns = kSize / kBlocks;
constexpr int kFinishingWarps = 4;

template <class Config>
using Job = gdn::Job<Config, kColumns>;

DEVICE int rank() { return blockIdx.x % kBlocks; }

// The block's columns of a chunk of V or O. The padding spreads every second row over the banks.
struct Slab {
  Quad rows[kChunk][kColumns / 4 + 1];
};

template <int kLimbs>
struct Stage {
  Keys<kLimbs> keys;
  PreparedChunk<kLimbs> record;
  Slab values;
};

template <class Config>
struct Shared {
  // A finishing warp may send a chunk's sums before its twin has read those of the chunk before.
  static constexpr int kSquareSlots = 2 * kFinishingWarps;

  Stage<Config::kLimbs> stages[Config::kStages];
  Slab outputs[kFinishingWarps];
  float other_squares[kSquareSlots][kChunk];
  common::BarrierRing<Config::kStages> loaded, stage_free;
  common::BarrierRing<kFinishingWarps> output_ready, output_free;
  common::BarrierRing<kSquareSlots> squares_sent;

  DEVICE auto& stage(u32 chunk) { return stages[chunk % Config::kStages]; }
  DEVICE Slab& output(u32 chunk) { return outputs[chunk % kFinishingWarps]; }

  DEVICE void init_barriers() {
    const auto init = [](auto& ring, int arrivals) {
      for (ptx::Mbarrier& barrier : ring.slot) ptx::mbarrier_init(barrier, arrivals);
    };
    init(loaded, 1 + 32);
    init(stage_free, kWarpgroup + 4);
    init(output_ready, kWarpgroup);
    init(output_free, 32);
    init(squares_sent, 1);
    ptx::fence_mbarrier_init();
  }
};

}  // namespace gdn::sm90_fp32::scan
