// chunk_mma for float32 heads of size 128 on Hopper, in two kernels:
//
//     prepare.cuh   computes all that does not depend on the state, for every chunk in parallel
//     scan.cuh      walks a sequence's chunks; reads v and writes the output, or the layer's y
//
// This header defines what the first passes to the second. The formulas are those of chunk_mma.cuh,
// over chunks of 32 tokens, except that beta moves out of P and into M:
//
//     M = (I + diag(beta) N)^-1 diag(beta)       Delta = M (V - e^c K S), which is beta E
//     O = scale (e^c Q S + P Delta)              S = e^c_last S + K^T e^(c_last - c) Delta
//
// Each element of an operand is split into Config::kLimbs 16-bit terms, its limbs:
//
//     1   "fast"      a Half                                      11 bits, one product
//     2   "highest"   a BFloat16, and another for the remainder   17 bits, three products
//
// Sums, v and the carried S are float32. Precision is lost where Q, K, S, V - e^c K S, Delta, M and
// P become operands.
//
// Both kernels are memory-bound. That is why a chunk is short: M and P grow with its square. The
// rows of q, k and v must be contiguous and 16-byte aligned.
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

// The counterpart of common::Block for a single Half limb.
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

// The limbs of one chunk of one key head, already swizzled: K in rows 0 to 31, and Q below it.
template <int kLimbs>
struct Keys {
  Tile limb[kLimbs][2];

  // The wgmma descriptor of limb p, at index 16j of the inner dimension. That dimension is the
  // channels or, with `transposed`, the rows.
  DEVICE u64 terms(int p, int j, bool transposed = false) const {
    return limb[0]->descriptor() + Tile::column_step(8 * p) + Tile::term_step(transposed, j);
  }
};

// The three 16 x 16 blocks of a lower triangular matrix, stored as the lanes hold them. Block
// (i, j) is number i + j. The upper right quarters of blocks 0 and 2 are zero, and are left out.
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

// What the scan needs for one chunk of one value head, besides K, Q and V.
template <int kLimbs>
struct PreparedChunk {
  Triangle<kLimbs> m, p;
  common::ColumnVector<kChunk> from_start;  // e^c
  common::ColumnVector<kChunk> to_end;      // e^(c_last - c)
};

template <int kLimbs>
struct PreparedChunks {
  Keys<kLimbs>* keys;           // [chunk, key head], with the chunks numbered by chunk_index
  PreparedChunk<kLimbs>* data;  // [chunk, head]
  ChunkIndex<kChunk> chunk_index;
};

}  // namespace gdn::sm90_fp32
