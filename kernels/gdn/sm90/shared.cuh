// The shared memory of chunk_mma and the barriers that pass it between the roles. Buffers and
// barriers are rings, addressed by the item: the chunk's number among all that the cluster takes.
//
//     barrier        arrivals                                             waited on by
//     keys_loaded    keys thread + bytes of K and Q                       the team, scan
//     prepared       publisher + what it mirrors; values thread + V       scan
//     keys_free      each scan warp of both blocks, for the item before   keys thread
//     stage_free     the same, once done with T and P; in the team's      prepare, publisher
//                    block only
//     emitted        each scan warp, once done with V and the output      values thread
//
// A helper has no keys thread, and hears from both of the others. Within a team:
//
//     gates_loaded       gates warp                                       prepare
//     queries_measured   gates warp and inverter                          prepare, gates warp
//     n_stored           each preparing warp                              inverter, gates warp
//     inverted           inverter, once T's diagonal blocks are stored    prepare
//     p_stored           each preparing warp                              publisher
//     t_stored           each preparing warp; gates warp, with factors    publisher
//
// The way from K being freed to its place being scanned again takes nearly three steps of the scan,
// which is all that four stages allow. Hence its own barriers: it is needed first, and free first.
#pragma once

#include "common/ring.cuh"
#include "gdn/sm90/inverse.cuh"
#include "gdn/sm90/job.cuh"
#include "ptx/tma.cuh"

namespace gdn::sm90 {

using common::Tile;

// One being scanned, one being prepared by each team, and one being loaded.
constexpr int kStages = 4;
constexpr int kValueSlots = 3;

using WaitToken = common::BarrierRing<kStages>::WaitToken;

using PerToken = common::ColumnVector<kChunk>;

// A lane's entries of a vector along the chunk's tokens.
struct TokenValues {
  common::ColumnValues block[4];

  TokenValues() = default;

  DEVICE explicit TokenValues(const PerToken& stored) {
#pragma unroll
    for (int j = 0; j < 4; ++j) block[j] = stored.for_block(j);
  }

  DEVICE float operator()(int j, int element) const { return block[j](element); }
};

struct Stage {
  common::InterleavedTile k, q, k_right, q_right;
  Tile t, p;
};

// The decays of a chunk. K and Q stay as they were loaded, so these carry their norms too.
// Forwards, K recalls with e^c and is written with e^(c_last - c); in reverse the two swap, and
// what is written changes sign.
struct Factors {
  PerToken recall;    // over |k|
  PerToken write;     // times beta, over |k|
  PerToken query;     // e^c, times the scale, over |q|
  float whole_chunk;  // e^c_last
};

struct Norms {
  PerToken key_scale;    // 1 / |k|
  PerToken query_scale;  // the scale over |q|
};

// What a team's warps exchange about the chunk that they prepare. Barriers go by item / kTeams.
// There are two of whatever the next chunk might reach before this one's readers do.
struct Desk {
  PerToken log2_decay, beta;  // c to base 2
  Norms norms[2];
  DiagonalBlock diagonal[4];
  int is_finished;  // comes in the place of a chunk's gates
  common::BarrierRing<1> gates_loaded, n_stored, inverted;
  common::BarrierRing<2> queries_measured, p_stored, t_stored;

  static_assert(kStages <= 2 * kTeams, "only the wait for K keeps norms from being overwritten");
  DEVICE Norms& norms_of(u32 item) { return norms[item / kTeams % 2]; }

  DEVICE void init_barriers() {
    ptx::mbarrier_init(gates_loaded[0], 1);
    ptx::mbarrier_init(n_stored[0], 4);
    ptx::mbarrier_init(inverted[0], 1);
    for (int i = 0; i < 2; ++i) {
      ptx::mbarrier_init(queries_measured[i], 2);
      ptx::mbarrier_init(p_stored[i], 4);
      ptx::mbarrier_init(t_stored[i], 4 + 1);
    }
  }
};

template <class Config>
struct Shared {
  using Cluster = sm90::Cluster<Config>;

  Stage stages[kStages];
  union {
    Tile values[kValueSlots];  // V, overwritten by the output
    Desk helper_desks[kTeams];
  };
  Factors factors[kStages];
  Desk own_desk;
  ptx::Corner destination[kValueSlots];  // of the output
  common::BarrierRing<kStages> keys_loaded, prepared, keys_free, stage_free, emitted;

  DEVICE Stage& stage(u32 item) { return stages[item % kStages]; }
  DEVICE Factors& factors_of(u32 item) { return factors[item % kStages]; }
  DEVICE Tile& values_of(u32 item) { return values[item % kValueSlots]; }
  DEVICE Desk& desk(int team) { return Config::kHasProducerBlock ? helper_desks[team] : own_desk; }

  DEVICE void init_barriers() {
    static_assert(kStages % kTeams == 0, "a stage is always prepared by the same team");
    for (int i = 0; i < kStages; ++i) {
      ptx::mbarrier_init(keys_loaded[i], Cluster::is_helper() ? kBlocks : 1);
      ptx::mbarrier_init(prepared[i], 2);
      ptx::mbarrier_init(keys_free[i], 4 * kBlocks);
      ptx::mbarrier_init(stage_free[i], 4 * kBlocks);
      ptx::mbarrier_init(emitted[i], 4);
    }
    for (int team = 0; team < kTeams; ++team) {
      if (Cluster::is_home_of(team)) desk(team).init_barriers();
    }
    ptx::fence_mbarrier_init();
  }
};

DEVICE void arrive_as_warp(ptx::Mbarrier& barrier) {
  __syncwarp();
  ptx::arrive(barrier, lane() == 0);
}

// Calls work(job, step, item) for the chunks that a team prepares.
template <class Config, class Work>
DEVICE void each_own_chunk(const Jobs<Config>& jobs, int team, Work work) {
  jobs.each([&](const Job<Config>& job, u32 first_item) {
#pragma unroll 1
    for (int step = (first_item ^ team) % kTeams; step < job.chunks; step += kTeams) {
      work(job, step, first_item + step);
    }
  });
}

}  // namespace gdn::sm90
