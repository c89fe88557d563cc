// The chunk form on mma.sync, for every card from 8.0 on and every head size. With c the running
// sum of g within a chunk and S the state before it:
//
//     N[t,s] = e^(c_t - c_s) k_t.k_s  (s < t)       P[t,s] = e^(c_t - c_s) q_t.k_s  (s <= t)
//     M = (I + diag(beta) N)^-1 diag(beta)          Delta = M (V - e^c K S)
//     O = scale (e^c Q S + P Delta)                 S = e^c_last S + K^T e^(c_last - c) Delta
//
// These are the formulas of chunk_mma.cuh with beta folded into M. They take two kernels:
//
//     prepare.cuh   computes what does not depend on S, for all chunks in parallel
//     scan.cuh      walks a sequence's chunks with S in registers
//
// A chunk is 32 tokens. One warp can then prepare it alone, and two stages of the largest heads fit
// the 99 KB of shared memory that every such card has.
//
// Sums and the carried S are float32. S, V - e^c K S, Delta, M and P are rounded to Element as
// operands, and the inverse is built from Half operands. If Element is Half, the operands carry the
// gains of gdn/gains.cuh. beta, which may be tiny, then moves out of M and into P and key_to_end,
// as in chunk_mma.cuh: M is that kernel's T, and Delta its E.
//
// The rows of q, k and v are dense, 16-byte aligned, and padded with zeros to a multiple of eight
// elements.
#pragma once

#include "common/block.cuh"
#include "gdn/gains.cuh"
#include "gdn/short_chunk.cuh"

namespace gdn::sm80 {

using common::swap_corners;
using namespace short_chunk;

using Vector = common::Vector<u32, 4>;  // eight elements

// The three 16 x 16 blocks of a chunk's lower triangle. Each lane's fragment is one vector.
struct Triangle {
  Vector stored[3][32];

  DEVICE Operand load(int i, int j) const {
    const Vector x = stored[i + j][lane()];
    return {x.at[0], x.at[1], x.at[2], x.at[3]};
  }
  DEVICE void store(int i, int j, const Operand& x) {
    stored[i + j][lane()] = {x.pair[0], x.pair[1], x.pair[2], x.pair[3]};
  }
};

// What the scan needs for one chunk of one value head. It reads K and Q unnormalised, so with
// kNormalize the factors also carry their norms.
struct PreparedChunk {
  Triangle m, p;
  common::ColumnVector<kChunk> key_from_start;  // e^c / |k|
  common::ColumnVector<kChunk> key_to_end;      // e^(c_last - c) / |k|
  float query_from_start[kChunk];               // e^c / |q|
  float chunk_decay;                            // e^c_last
  // Used only with gains.
  float recall_bound;
  Bound next_state_bound;
};

struct PreparedChunks {
  PreparedChunk* data;  // [chunk index, value head]
  ChunkIndex<kChunk> chunk_index;
  // With Config::kScaledOutput, the inverse gains of one sequence's output: [chunk, head, columns /
  // 16].
  float* output_scales;
};

}  // namespace gdn::sm80
