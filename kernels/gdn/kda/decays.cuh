// The decays between the 16 tokens of a block, for 16 channels. Rows are tokens.
//
// The decay from token s to a later token t is split at a pivot between them, as e^(c_t - c_pivot)
// e^(c_pivot - c_s). Neither factor exceeds 1, whatever the gates, and neither depends on a token
// after t. One pivot serves all pairs that lie on its two sides, so halving the block finds one for
// every pair. At level l, the runs of 2^l tokens are paired up, with a pivot between each two:
//
//            s: 0 1 2 3 4 5 6 7
//        t: 1   0
//           2   1 1
//           3   1 1 0
//           4   2 2 2 2
//           5   2 2 2 2 0
//           6   2 2 2 2 1 1
//           7   2 2 2 2 1 1 0
//
// An exponent is a sum of the gates between a token and its pivot, and never a difference of
// running sums, so a reset costs no later token a digit. The sums are products with a matrix of
// zeros and ones, which is a third of the work of shuffles. For that, the gates are rounded to a
// Config::GateBlock: to a Half beside one limb, and to three limbs beside two.
#pragma once

#include "gdn/segments/tiles.cuh"
#include "ptx/math.cuh"

namespace gdn::kda {

using namespace segments;

using common::ColumnValues;

// Where a token's decay is measured to: the pivot of a level, or an end of the block.
constexpr int kLevels = 4, kToStart = kLevels, kToEnd = kLevels + 1, kPivots = kLevels + 2;

// Whether gate u counts in token t's decay to that pivot.
DEVICE bool lies_between(int u, int t, int pivot) {
  if (pivot >= kLevels) return (u <= t) == (pivot == kToStart);
  return (t ^ u) >> pivot == 0 && (u <= t) == (t >> pivot & 1);
}

// Whether an element's token comes after the pivot of its level.
DEVICE bool is_after_pivot(int element, int level) {
  return level == kLevels - 1 ? common::row_slot(element) : lane() >> (2 + level) & 1;
}

// Whether an element of a block [token, token] belongs to this level, on either side of the
// diagonal.
DEVICE bool is_of_level(int element, int level) {
  const bool in_corner = common::row_slot(element) != element / 4;
  if (level == kLevels - 1) return in_corner;
  return !in_corner && (lane() / 4 ^ fragment_column(element % 2)) >> level == 1;
}

// A block of zeros and ones that can be multiplied with a Block.
template <class Block>
using Mask = decltype(common::ones_like(Block{}));

// Row t has ones for the gates that count in token t's decay to the pivot.
template <class Block>
DEVICE Mask<Block> gates_between(int pivot, bool transposed = false) {
  return common::masked(common::ones_like(Block{}), [&](int e) {
    const int row = fragment_row(e), column = fragment_column(e);
    return transposed ? lies_between(row, column, pivot) : lies_between(column, row, pivot);
  });
}

// A block's gates, in base 2.
template <class Config>
class Gates {
  using GateBlock = typename Config::GateBlock;

  GateBlock transposed;

 public:
  // A reset is clamped, to a decay that is still zero, since a product cannot skip an infinity.
  DEVICE explicit Gates(const Accumulator& g)
      : transposed(GateBlock::of(make_block([&](int e) {
                     return ptx::max_or_nan(g.value[e] * 1.44269504f, -1024.f);
                   })).transposed()) {}

  DEVICE Accumulator sums(const Mask<GateBlock>& between) const {
    return product(between, transposed);
  }
};

DEVICE Accumulator decays_of(const Accumulator& sums) {
  return make_block([&](int e) { return ptx::exp2(sums.value[e]); });
}

// The last four lanes hold the last token, whose decay from the start is the whole block's.
DEVICE bool holds_last_token() { return lane() >= 28; }
DEVICE ColumnValues at_last_token(const Accumulator& x) {
  return {x.value[2], x.value[3], x.value[6], x.value[7]};
}

// k * factor, but q * factor for the tokens after this level's pivots. One product with this takes
// the place of two, since a token after a pivot only reads, and one before it only writes.
DEVICE Accumulator queries_after_pivot(const Accumulator& q, Accumulator keys,
                                       const Accumulator& factor, int level) {
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    if (is_after_pivot(e, level)) keys.value[e] = q.value[e] * factor.value[e];
  }
  return keys;
}

}  // namespace gdn::kda
