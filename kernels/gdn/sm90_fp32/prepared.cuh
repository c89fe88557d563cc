// chunk_mma for float32 rows of 128 on Hopper, in two kernels. The formulas are those of
// chunk_mma.cuh, over chunks of 32 tokens.
//
//     prepare.cuh   all that does not depend on the state, for every chunk at once, into records
//     scan.cuh      walks a sequence's chunks; reads v and writes the output, or the layer's y
//
// An operand is Config::kLimbs 16-bit numbers for each element:
//
//     1   "fast"      a Half                                        11 bits, one product
//     2   "highest"   a BFloat16, and another for what that missed  17 bits, three products
//
// Sums, v and the carried S are float32. Q, K, S, V - e^c K S, Delta, M and P are operands.
//
// Both kernels are bound by memory. That is why a chunk is short: M and P grow with its square.
// The rows of q, k and v are dense and 16-byte aligned.
#pragma once

#include "common/block.cuh"
#include "common/tile.cuh"
#include "gdn/short_chunk.cuh"

namespace gdn::sm90_fp32 {

using common::product;
using common::Quad;
using common::Tile;
using namespace short_chunk;

constexpr int kSize = 128;
constexpr int kWarpgroup = 128;

// A common::Block of one Half limb.
struct alignas(16) HalfBlock {
  Operand limb[1];

  DEVICE static HalfBlock of(const Accumulator& x) { return {round_block<Half>(x)}; }
  DEVICE HalfBlock transposed() const {
    return {common::swap_corners(ptx::transpose_matrices(limb[0]))};
  }
};

// sum + left * right^T
DEVICE Accumulator product(const HalfBlock& left, const HalfBlock& right, Accumulator sum = {}) {
  return ptx::mma<Half>(left.limb[0], common::swap_corners(right.limb[0]), sum);
}

template <int kLimbs>
using Block = Choose<kLimbs == 1, HalfBlock, common::Block<kLimbs>>;
template <int kLimbs>
using Limb = Choose<kLimbs == 1, Half, BFloat16>;

// Of one chunk of one key head: K in rows 0 to 31 and Q below it, already swizzled.
template <int kLimbs>
struct Keys {
  Tile limb[kLimbs][2];

  // For wgmma: term 16j of limb p. The terms are the channels, or with `transposed` the rows.
  DEVICE u64 terms(int p, int j, bool transposed = false) const {
    return limb[0]->descriptor() + Tile::column_step(8 * p) + Tile::term_step(transposed, j);
  }
};

// A lower triangle's three blocks, as each lane holds them. Block (i, j) is number i + j. The upper
// right quarters of blocks 0 and 2 are zero, and are left out.
template <int kLimbs>
struct Triangle {
  struct {
    common::Vector<u32, 4> corner[32], diagonal[32];
    common::Vector<u32, 2> below_diagonal[32];
  } limbs[kLimbs];

  DEVICE void load(Block<kLimbs> (&blocks)[3]) const {
#pragma unroll
    for (int p = 0; p < kLimbs; ++p) {
      const auto corner = limbs[p].corner[lane()], diagonal = limbs[p].diagonal[lane()];
      const auto below = limbs[p].below_diagonal[lane()];
      blocks[0].limb[p] = {diagonal.at[0], below.at[0], 0, diagonal.at[1]};
      blocks[1].limb[p] = {corner.at[0], corner.at[1], corner.at[2], corner.at[3]};
      blocks[2].limb[p] = {diagonal.at[2], below.at[1], 0, diagonal.at[3]};
    }
  }

  DEVICE void store(const Accumulator (&x)[3]) {
    using Split = Block<kLimbs>;
    const Split blocks[3] = {Split::of(x[0]), Split::of(x[1]), Split::of(x[2])};
#pragma unroll
    for (int p = 0; p < kLimbs; ++p) {
      const u32 *upper = blocks[0].limb[p].pair, *corner = blocks[1].limb[p].pair;
      const u32* lower = blocks[2].limb[p].pair;
      limbs[p].corner[lane()] = {corner[0], corner[1], corner[2], corner[3]};
      limbs[p].diagonal[lane()] = {upper[0], upper[3], lower[0], lower[3]};
      limbs[p].below_diagonal[lane()] = {upper[1], lower[1]};
    }
  }
};

// Of one chunk of one value head.
template <int kLimbs>
struct PreparedChunk {
  Triangle<kLimbs> m, p;
  common::ColumnVector<kChunk> from_start;  // e^c
  common::ColumnVector<kChunk> to_end;      // e^(c_last - c)
};

template <int kLimbs>
struct PreparedChunks {
  Keys<kLimbs>* keys;           // [place, key head]
  PreparedChunk<kLimbs>* data;  // [place, head]
  ChunkIndex<kChunk> chunk_index;
};

}  // namespace gdn::sm90_fp32
