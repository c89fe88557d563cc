// The chunk form on mma.sync, for every card from 8.0 and every head size, in two kernels. The
// formulas and the roundings are those of chunk_mma.cuh.
//
//     prepare.cuh   all that does not depend on the state, for every chunk at once, into records
//     scan.cuh      walks a sequence's chunks with the state in registers
//
// A chunk is 32 tokens. One warp can then prepare it alone, and two stages of the largest heads fit
// the 99 KB of shared memory that every such card has.
//
// The rows of q, k and v are dense, 16-byte aligned, and padded with zeros to eight elements.
#pragma once

#include "common/block.cuh"
#include "gdn/short_chunk.cuh"

namespace gdn::sm80 {

using common::swap_corners;
using namespace short_chunk;

using Piece = common::Vector<u32, 4>;  // eight elements

// The three blocks of a lower triangle, as each lane holds them.
struct Triangle {
  Piece stored[3][32];

  DEVICE Operand load(int i, int j) const {
    const Piece x = stored[i + j][lane()];
    return {x.at[0], x.at[1], x.at[2], x.at[3]};
  }
  DEVICE void store(int i, int j, const Operand& x) {
    stored[i + j][lane()] = {x.pair[0], x.pair[1], x.pair[2], x.pair[3]};
  }
};

// Of one chunk of one value head. K and Q stay as they are, so the factors carry their norms too.
struct PreparedChunk {
  Triangle m, p;
  common::ColumnVector<kChunk> key_from_start;  // e^c / |k|
  common::ColumnVector<kChunk> key_to_end;      // e^(c_last - c) / |k|
  float query_from_start[kChunk];               // e^c / |q|
  float whole_chunk;                            // e^c_last
};

struct PreparedChunks {
  PreparedChunk* data;  // [place, head]
  ChunkIndex<kChunk> chunk_index;
};

}  // namespace gdn::sm80
