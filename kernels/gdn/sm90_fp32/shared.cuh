// The shared memory of scan.cuh, and the barriers that pass it between the roles.
//
//     barrier        arrivals                                                     waited on by
//     stage_full     producer's lane 0 + bytes of the Keys and PreparedChunk;     consumer
//                    each producer lane, once its copies of V have landed
//     stage_empty    each consumer thread; each consumer warp of the other block  producer
//     output_full    each consumer thread                                         epilogue
//     output_empty   each lane of the chunk's epilogue warp                       consumer
//     squares_full   that warp's lane 0 + bytes of the other block's sums         epilogue
#pragma once

#include "common/ring.cuh"
#include "gdn/sm90_fp32/prepared.cuh"

namespace gdn::sm90_fp32::scan {

constexpr int kBlocks = 2, kColumns = kSize / kBlocks;
constexpr int kEpilogueWarps = 4;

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
  PreparedChunk<kLimbs> prepared;
  Slab values;
};

template <class Config>
struct Shared {
  // Double-buffered: an epilogue warp may send a chunk's sums of squares before its counterpart in
  // the other block has read the previous ones.
  static constexpr int kSquareSlots = 2 * kEpilogueWarps;

  Stage<Config::kLimbs> stages[Config::kStages];
  Slab outputs[kEpilogueWarps];
  float other_squares[kSquareSlots][kChunk];
  common::ClusterRing<Config::kStages> stage_full, stage_empty;
  common::BarrierRing<kEpilogueWarps> output_full, output_empty;
  common::ClusterRing<kSquareSlots> squares_full;

  DEVICE auto& stage(u32 chunk) { return stages[chunk % Config::kStages]; }
  DEVICE Slab& output(u32 chunk) { return outputs[chunk % kEpilogueWarps]; }

  DEVICE void init_barriers() {
    const auto init = [](auto& ring, int arrivals) {
      for (ptx::Mbarrier& barrier : ring.slot) ptx::mbarrier_init(barrier, arrivals);
    };
    init(stage_full, 1 + 32);
    init(stage_empty, kWarpgroup + 4);
    init(output_full, kWarpgroup);
    init(output_empty, 32);
    init(squares_full, 1);
    ptx::fence_mbarrier_init();
  }
};

}  // namespace gdn::sm90_fp32::scan
