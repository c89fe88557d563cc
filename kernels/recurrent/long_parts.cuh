// What long_sweep.cuh leaves for long_finish.cuh. For each chunk and each run of channels, that is
// a part of (Q rho)^T for every slab of 64 columns, and after those one of Q Q^T.
//
// A part is 64 x 64 sums of a warpgroup. They stay float32, since a state's term and a chunk's may
// cancel. A part lies in the order of the registers (common/fragment.cuh), so both kernels move it
// in whole vectors and rearrange nothing.
#pragma once

#include "common/fragment.cuh"
#include "recurrent/decay.cuh"

namespace recurrent::long_parts {

constexpr int kTokens = 64, kColumns = 64;  // of a chunk, and of a slab

using Sums = ptx::Accumulator[4];

// How many of a warp's four 16 x 16 blocks of Q Q^T lie on or below the diagonal. The causal mask
// zeroes the others, so they are neither stored nor loaded.
DEVICE int lower_blocks(int warp) { return warp + 1; }

struct Part {
  Quad quads[4][8][32];  // [warp of the warpgroup, half of a 16 x 16 block, lane]

  DEVICE void store(int warp, const Sums& sums, int blocks = 4) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* x = &sums[i / 2].value[i % 2 * 4];
      if (i / 2 < blocks) quads[warp][i][lane()] = {x[0], x[1], x[2], x[3]};
    }
  }

  DEVICE void add_to(int warp, Sums& sums, int blocks = 4) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Quad x = i / 2 < blocks ? quads[warp][i][lane()] : Quad{};
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[i / 2].value[i % 2 * 4 + e] += x.at[e];
    }
  }
};

using Parts = View<Part, 5>;  // [batch, head, chunk, slab, split], dense

}  // namespace recurrent::long_parts
