// What long_sweep.cuh leaves for long_finish.cuh. For each chunk and each run of channels, that is
// a part of (Q rho)^T for every slab of 64 columns, and after those one of Q Q^T.
//
// A part is 64 x 64 sums of a warpgroup in bfloat16. It lies in the order of the registers
// (common/fragment.cuh), so both kernels move it in whole vectors and rearrange nothing.
#pragma once

#include "common/fragment.cuh"
#include "common/packed.cuh"
#include "recurrent/decay.cuh"

namespace recurrent::long_parts {

constexpr int kTokens = 64, kColumns = 64;  // of a chunk, and of a slab

using Block = common::Packed<BFloat16, 8>;  // a lane's share of 16 x 16 sums
using Sums = ptx::Accumulator[4];

struct Part {
  Block blocks[4][4][32];  // [warp of the warpgroup, block, lane]

  DEVICE void store(int warp, const Sums& sums) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      blocks[warp][j][lane()] = Block::of([&](int e) { return sums[j].value[e]; });
  }

  DEVICE void add_to(int warp, Sums& sums) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Block block = blocks[warp][j][lane()];
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[j].value[e] += block[e];
    }
  }
};

using Parts = View<Part, 5>;  // [batch, head, chunk, slab, split], dense

}  // namespace recurrent::long_parts
