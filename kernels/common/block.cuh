// Products of 16 x 16 blocks within a warp, on any card. Both operands and the sum have the layout
// of fragment.cuh.
//
// From 8.0 on, a Block holds each element as kLimbs bfloat16 limbs (exact.cuh) or as one Half, and
// the tensor cores multiply limb by limb. Before 8.0 it is a FloatBlock, and a product is float32
// multiply-adds on operands gathered by shuffles.
#pragma once

#include "common/fragment.cuh"
#include "common/packed.cuh"

#if DRAGONRT_ARCH >= 80
#include "common/exact.cuh"
#include "ptx/matrix.cuh"
#include "ptx/mma.cuh"
#endif

namespace common {

struct alignas(16) FloatBlock {
  Accumulator floats;

  DEVICE static FloatBlock of(const Accumulator& x) { return {x}; }

  DEVICE Accumulator widened() const { return floats; }

  DEVICE FloatBlock transposed() const {
    return {make_block([&](int e) {
      const int source = fragment_column(e) % 8 * 4 + lane() / 8;
      const float* pair = floats.value + 2 * (e / 4) + 4 * row_slot(e);
      const float even = __shfl_sync(kAllLanes, pair[0], source);
      const float odd = __shfl_sync(kAllLanes, pair[1], source);
      return lane() / 4 % 2 ? odd : even;
    })};
  }
};

// sum + left * right^T
DEVICE Accumulator product(const FloatBlock& left, const FloatBlock& right, Accumulator sum = {}) {
#pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      // Gather element e from the lanes that hold this lane's rows of `left`, and from those that
      // hold the rows of `right` that make its columns.
      if (row_slot(e) == 1) continue;
      float a[2], b[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        a[i] = __shfl_sync(kAllLanes, left.floats.value[e + 2 * i], lane() / 4 * 4 + holder);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int source = (lane() % 4 * 2 + j % 2) * 4 + holder;
        b[j] = __shfl_sync(kAllLanes, right.floats.value[e + j / 2 * 2], source);
      }
      sum =
          make_block([&](int n) { return fmaf(a[row_slot(n)], b[column_slot(n)], sum.value[n]); });
    }
  }
  return sum;
}

// The block with zeros wherever keep(element) is false.
template <class Keep>
DEVICE FloatBlock masked(const FloatBlock& block, Keep keep) {
  return {make_block([&](int e) { return keep(e) ? block.floats.value[e] : 0.f; })};
}

// A block of ones that can be multiplied with the given one.
DEVICE FloatBlock ones_like(const FloatBlock&) {
  return {make_block([](int) { return 1.f; })};
}

#if DRAGONRT_ARCH >= 80
// Swaps the two off-diagonal 8 x 8 quarters. If each quarter is transposed already, this completes
// the block's transpose.
DEVICE Operand swap_corners(const Operand& x) {
  return {x.pair[0], x.pair[2], x.pair[1], x.pair[3]};
}

template <int kLimbs, class Element = BFloat16>
struct alignas(16) Block {
  static_assert(kLimbs == 1 || kSame<Element, BFloat16>);
  Operand limb[kLimbs];

  DEVICE static Block of(Accumulator x) {
    Block block;
#pragma unroll
    for (Operand& limb : block.limb) limb = kLimbs == 1 ? round_block<Element>(x) : peel_block(x);
    return block;
  }

  DEVICE Accumulator widened() const {
    return make_block([&](int e) {
      float sum = widen_element<Element>(limb[0], e);
#pragma unroll
      for (int p = 1; p < kLimbs; ++p) sum += widen_element<Element>(limb[p], e);
      return sum;
    });
  }

  DEVICE Block transposed() const {
    Block block;
#pragma unroll
    for (int p = 0; p < kLimbs; ++p) block.limb[p] = swap_corners(ptx::transpose_matrices(limb[p]));
    return block;
  }
};

// sum + left * right^T. Pairs of limbs whose product is below the operands' precision are skipped.
template <int kLeft, int kRight, class Element>
DEVICE Accumulator product(const Block<kLeft, Element>& left, const Block<kRight, Element>& right,
                           Accumulator sum = {}) {
#pragma unroll
  for (int n = 0; n < kLeft * kRight; ++n) {
    const int i = n / kRight, j = n % kRight;
    if (i + j < max(kLeft, kRight)) {
      sum = ptx::mma<Element>(left.limb[i], swap_corners(right.limb[j]), sum);
    }
  }
  return sum;
}

template <int kLimbs, class Element, class Keep>
DEVICE Block<kLimbs, Element> masked(Block<kLimbs, Element> block, Keep keep) {
#pragma unroll
  for (int n = 0; n < 4 * kLimbs; ++n) {
    const int i = n % 4;
    block.limb[n / 4].pair[i] &=
        (keep(2 * i) ? 0xffffu : 0u) | (keep(2 * i + 1) ? 0xffff0000u : 0u);
  }
  return block;
}

template <int kLimbs, class Element>
DEVICE Block<1, Element> ones_like(const Block<kLimbs, Element>&) {
  constexpr u32 kOnes = kSame<Element, Half> ? 0x3c003c00 : 0x3f803f80;
  return {kOnes, kOnes, kOnes, kOnes};
}

// A 32 x 16 matrix in shared memory. Each lane writes one row, and the warp reads it back as two
// blocks, one above the other.
template <int kLimbs>
struct SharedBlocks {
  Block<1> half_rows[kLimbs][2][32];

  DEVICE void write(const float (&row)[16]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto split = Block<kLimbs>::of(make_block([&](int e) { return row[8 * half + e]; }));
#pragma unroll
      for (int p = 0; p < kLimbs; ++p) half_rows[p][half][lane()] = {split.limb[p]};
    }
  }

  template <bool kTransposed = false>
  DEVICE Block<kLimbs> load(int i) const {
    Block<kLimbs> block;
#pragma unroll
    for (int p = 0; p < kLimbs; ++p) {
      const void* row = &half_rows[p][lane() / 16][16 * i + lane() % 16];
      block.limb[p] =
          kTransposed ? swap_corners(ptx::load_matrices_transposed(row)) : ptx::load_matrices(row);
    }
    return block;
  }

  // The same values as load<true>, loaded straight into the register order of a left operand.
  DEVICE Block<kLimbs> load_transposed_left(int i) const {
    Block<kLimbs> block;
#pragma unroll
    for (int p = 0; p < kLimbs; ++p) {
      const int row = 16 * i + lane() / 16 * 8 + lane() % 8;
      block.limb[p] = ptx::load_matrices_transposed(&half_rows[p][lane() / 8 % 2][row]);
    }
    return block;
  }
};
#else
template <int, class = BFloat16>
using Block = FloatBlock;

template <int kLimbs>
struct SharedBlocks {
  float columns[16][32];

  DEVICE void write(const float (&row)[16]) {
#pragma unroll
    for (int j = 0; j < 16; ++j) columns[j][lane() ^ 2 * j] = row[j];
  }

  template <bool kTransposed = false>
  DEVICE Block<kLimbs> load(int i) const {
    return {make_block([&](int e) {
      const int row = kTransposed ? fragment_column(e) : fragment_row(e);
      const int column = kTransposed ? fragment_row(e) : fragment_column(e);
      return columns[column][(16 * i + row) ^ 2 * column];
    })};
  }

  DEVICE Block<kLimbs> load_transposed_left(int i) const { return load<true>(i); }
};
#endif

// The same result as Block::of, but the tensor cores subtract each limb, by a product with -I. That
// takes two instructions a limb instead of sixteen.
template <int kLimbs>
DEVICE Block<kLimbs> split_by_products(Accumulator x) {
#if DRAGONRT_ARCH >= 80
  const int row = fragment_row(0), column = fragment_column(0);
  const u32 minus_one = row == column ? 0xbf80 : row == column + 1 ? 0xbf800000 : 0;
  Block<kLimbs> block;
#pragma unroll
  for (int p = 0; p < kLimbs; ++p) {
    block.limb[p] = round_block<BFloat16>(x);
    if (p + 1 < kLimbs) x = ptx::mma_diagonal(block.limb[p], minus_one, x);
  }
  return block;
#else
  return {x};
#endif
}

// Drops the smaller limbs, for a product that needs less precision.
#if DRAGONRT_ARCH >= 80
template <int kFewer, int kLimbs>
DEVICE Block<kFewer> leading_limbs(const Block<kLimbs>& block) {
  Block<kFewer> leading;
#pragma unroll
  for (int p = 0; p < kFewer; ++p) leading.limb[p] = block.limb[p];
  return leading;
}
#else
template <int>
DEVICE FloatBlock leading_limbs(const FloatBlock& block) {
  return block;
}
#endif

template <int kFewer, int kLimbs>
DEVICE const SharedBlocks<kFewer>& leading_limbs(const SharedBlocks<kLimbs>& blocks) {
  return reinterpret_cast<const SharedBlocks<kFewer>&>(blocks);
}

// Builds a block from elements `first` to `first + 3` of each of the lane's two rows. A bfloat16 is
// exact in one limb and a Half in two; a float gets kLimbs.
template <int kLimbs, class Element>
DEVICE auto block_of(const Packed<Element, 8> (&rows)[2], int first) {
#if DRAGONRT_ARCH >= 80
  if constexpr (kSame<Element, BFloat16>) {
    const u32 *upper = rows[0].word + first / 2, *lower = rows[1].word + first / 2;
    return Block<1>{upper[0], lower[0], upper[1], lower[1]};
  } else
#endif
    return Block<(kSame<Element, float> ? kLimbs : 2)>::of(
        make_block([&](int e) { return rows[row_slot(e)][first + column_slot(e)]; }));
}

}  // namespace common
