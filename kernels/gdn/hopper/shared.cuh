// The shared memory of chunk_mma and the barriers that pass it between the roles.
//
//     barrier        arrivals                                          waited on by
//     keys_loaded    keys warp + bytes of K and Q; gates warp's lanes  prepare, scan
//     prepared       each preparing thread, or the other block + bytes scan
//     stage_free     each scan thread; each scan warp of the other     keys and gates warps
//     values_loaded  values warp + bytes of V                          scan
//     output_ready   each scan warp                                    values warp
//
// A stage is loaded only after both blocks have freed it, so keys_loaded also tells the preparing
// warps that they may overwrite the stage's M, P and factors, here and in the other block.
#pragma once

#include "common/ring.cuh"
#include "common/tile.cuh"
#include "gdn/call.cuh"
#include "gdn/hopper/inverse.cuh"

namespace gdn::hopper {

using common::Tile;

constexpr int kChunk = 64;
constexpr int kBlocks = 2;
constexpr int kWarpgroup = 128;
// One being scanned, one being prepared in each block, and one being loaded.
constexpr int kStages = 4;
constexpr int kValueSlots = 3;

template <class Config>
using Job = gdn::Job<Config, 64>;

using PerToken = common::ColumnVector<kChunk>;

DEVICE int rank() { return blockIdx.x % kBlocks; }

template <class Config>
DEVICE int chunk_count(const Job<Config>& job) {
  return common::ceil_div(job.length, kChunk);
}

struct Stage {
  Tile k[2], q[2];
  Tile m, p;
};

// The decays of a chunk. K and Q stay as they were loaded, so these carry their norms too.
struct Factors {
  PerToken key_from_start;    // e^c / |k|
  PerToken query_from_start;  // e^c / |q|
  PerToken key_to_end;        // e^(c_last - c) / |k|
  float whole_chunk;          // e^c_last
};

struct Gates {
  PerToken log2_decay;  // c, to base 2
  PerToken beta;
};

struct Shared {
  Stage stages[kStages];
  Tile values[kValueSlots];  // V, overwritten by O
  Factors factors[kStages];
  Gates gates[kStages / kBlocks];
  PerToken key_scale, query_scale;  // 1 / |k| and 1 / |q| of the chunk being prepared
  TriangleBlocks triangle;
  common::BarrierRing<kStages> keys_loaded, prepared, stage_free;
  common::BarrierRing<kValueSlots> values_loaded, output_ready;

  DEVICE Stage& stage(u32 chunk) { return stages[chunk % kStages]; }
  DEVICE Factors& factors_of(u32 chunk) { return factors[chunk % kStages]; }
  DEVICE Gates& gates_of(u32 chunk) { return gates[chunk % kStages / kBlocks]; }
  DEVICE Tile& values_of(u32 chunk) { return values[chunk % kValueSlots]; }

  DEVICE void init_barriers() {
    static_assert(kStages % kBlocks == 0, "a stage is always prepared by the same block");
    for (int i = 0; i < kStages; ++i) {
      ptx::mbarrier_init(keys_loaded[i], i % kBlocks == rank() ? 1 + 32 : 1);
      ptx::mbarrier_init(prepared[i], i % kBlocks == rank() ? kWarpgroup : 1);
      ptx::mbarrier_init(stage_free[i], kWarpgroup + 4);
    }
    for (int i = 0; i < kValueSlots; ++i) {
      ptx::mbarrier_init(values_loaded[i], 1);
      ptx::mbarrier_init(output_ready[i], 4);
    }
    ptx::fence_mbarrier_init();
  }
};

}  // namespace gdn::hopper
