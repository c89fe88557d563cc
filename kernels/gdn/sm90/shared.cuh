// The shared memory of chunk_mma, and the barriers that pass it between the roles. Buffers and
// barriers are rings indexed by `item`, the chunk's number among all that the cluster processes.
//
//     barrier        arrivals                                              waited on by
//     keys_full      keys thread + bytes of K and Q                        producer group, scan
//     stage_full     broadcast thread + bytes of T, P and the factors;     scan
//                    values thread + bytes of V
//     keys_empty     each scan warp of both blocks, once done with the     keys thread
//                    previous item's K and Q
//     stage_empty    each scan warp of both blocks, once done with T and   prepare, broadcast
//                    P; only in the block that prepared them
//     output_full    each scan warp, once its output has replaced V        values thread
//
// A producer block has no keys thread, so those of both consumer blocks arrive at its keys_full.
// Within a producer group:
//
//     gates_full         gates warp                                        prepare
//     query_norms_full   each measuring warp                               prepare, gates
//     n_full             each preparing warp                               invert, gates
//     diagonal_full      invert warp, once T's diagonal blocks are stored  prepare
//     p_full             each preparing warp                               broadcast
//     t_full             each preparing warp; gates warp, for the factors  broadcast
//
// Refilling a stage, from the release of its K until it can be scanned again, takes nearly three
// steps of the scan, which is all that four stages allow. K and Q therefore have barriers of their
// own: they are the first part of a stage to be needed, and the first to be released.
#pragma once

#include "common/ring.cuh"
#include "gdn/sm90/gains.cuh"
#include "gdn/sm90/inverse.cuh"
#include "ptx/tma.cuh"

namespace gdn::sm90 {

using common::Tile;

// One stage is being scanned, one is being prepared by each producer group, and one is being
// loaded.
constexpr int kStages = 4;
constexpr int kValueSlots = 3;

using WaitToken = common::ClusterRing<kStages>::WaitToken;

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

  DEVICE TokenValues operator*(float x) const {
    TokenValues product;
#pragma unroll
    for (int j = 0; j < 4; ++j) product.block[j] = scaled(block[j], x);
    return product;
  }
};

// One chunk's operands. k and q hold the first 64 channels, k_right and q_right the other 64.
struct Stage {
  common::InterleavedTile k, q, k_right, q_right;
  Tile t, p;
};

// The per-token factors that the scan applies to a chunk. K and Q are not normalised in shared
// memory, so the factors include their inverse norms. The formulas below are for the forward
// passes. In reverse, `recall` and `write` swap their decays, and `write` changes sign.
struct Factors {
  PerToken recall;    // e^c / |k|
  PerToken write;     // e^(c_last - c) beta / |k|
  PerToken query;     // e^c scale / |q|
  float chunk_decay;  // e^c_last
};

struct BoundedFactors : Factors {
  Bounds bounds;
};

template <class Config>
using FactorsOf = Choose<kHasGains<Config>, BoundedFactors, Factors>;

// Rows that are not normalised are still measured if a bound needs their lengths.
template <class Config>
constexpr bool kMeasuresKeys = Config::kNormalize || kHasGains<Config>;
template <class Config>
constexpr bool kMeasuresQueries =
    Config::kNormalize ? kReadsQueries<Config>
                       : kHasGains<Config> && Config::kPass == Pass::kReverse;

// Without Config::kNormalize, these hold the squared lengths instead.
struct Norms {
  PerToken key_scale;    // 1 / |k|
  PerToken query_scale;  // scale / |q|

  // Without Config::kNormalize, the gain of P in reverse.
  DEVICE float p_gain() {
    const auto longest = [](PerToken& squares) {
      return length_of(max_lanes(fmaxf(squares[2 * lane()], squares[2 * lane() + 1])));
    };
    return gain_for(longest(key_scale) * longest(query_scale));
  }
};

// What the warps of a producer group exchange about the chunk that they prepare. Its barriers are
// indexed by item / kProducerGroups. The norms and the rings of two are double-buffered: the next
// chunk may write these while this one is still being read.
struct ProducerShared {
  PerToken log2_decay, beta;  // log2_decay is c in base 2
  Norms norms[2];
  DiagonalBlock diagonal[4];
  int is_finished;  // sent through gates_full in place of gates, when no chunk is left
  common::BarrierRing<1> gates_full, n_full, diagonal_full;
  common::BarrierRing<2> query_norms_full, p_full, t_full;

  static_assert(kStages <= 2 * kProducerGroups,
                "only the wait for K keeps norms from being overwritten");
  DEVICE Norms& norms_of(u32 item) { return norms[item / kProducerGroups % 2]; }

  DEVICE void init_barriers() {
    ptx::mbarrier_init(gates_full[0], 1);
    ptx::mbarrier_init(n_full[0], 4);
    ptx::mbarrier_init(diagonal_full[0], 1);
    for (int i = 0; i < 2; ++i) {
      ptx::mbarrier_init(query_norms_full[i], 2);
      ptx::mbarrier_init(p_full[i], 4);
      ptx::mbarrier_init(t_full[i], 4 + 1);
    }
  }
};

template <class Config>
struct Shared {
  using Cluster = sm90::Cluster<Config>;

  Stage stages[kStages];
  Tile values[kValueSlots];  // V, overwritten by the output
  FactorsOf<Config> factors[kStages];
  ProducerShared producer;
  ptx::Coordinates destination[kValueSlots];  // where each slot's output is to be stored
  common::ClusterRing<kStages> keys_full, stage_full, keys_empty, stage_empty;
  common::BarrierRing<kStages> output_full;

  DEVICE Stage& stage(u32 item) { return stages[item % kStages]; }
  DEVICE FactorsOf<Config>& factors_of(u32 item) { return factors[item % kStages]; }
  DEVICE Tile& values_of(u32 item) { return values[item % kValueSlots]; }

  DEVICE void init_barriers() {
    static_assert(kStages % kProducerGroups == 0, "a stage is always prepared by the same group");
    for (int i = 0; i < kStages; ++i) {
      ptx::mbarrier_init(keys_full[i], Cluster::is_producer_block() ? kConsumerBlocks : 1);
      ptx::mbarrier_init(stage_full[i], 2);
      ptx::mbarrier_init(keys_empty[i], 4 * kConsumerBlocks);
      ptx::mbarrier_init(stage_empty[i], 4 * kConsumerBlocks);
      ptx::mbarrier_init(output_full[i], 4);
    }
    producer.init_barriers();
    ptx::fence_mbarrier_init();
  }
};

DEVICE void arrive_as_warp(ptx::Mbarrier& barrier) {
  __syncwarp();
  ptx::arrive(barrier, lane() == 0);
}

// Calls work(job, step, item) for each chunk that this producer group prepares.
template <class Config, class Work>
DEVICE void each_own_chunk(const Jobs<Config>& jobs, int group, Work work) {
  jobs.each([&](const Job<Config>& job, u32 first_item) {
#pragma unroll 1
    for (int step = (first_item ^ group) % kProducerGroups; step < job.chunks;
         step += kProducerGroups) {
      work(job, step, first_item + step);
    }
  });
}

}  // namespace gdn::sm90
