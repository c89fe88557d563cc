// The triangular solve of 16 tokens.
#pragma once

#include "gdn/segments/tiles.cuh"

namespace gdn::segments {

// Computes (I + N beta)^-1 N by doubling; given -N and beta, it computes the negative of that. If X
// is the result for the diagonal squares of one size and C couples them in pairs, then X + (I - X
// beta) C (I - beta X) is that for twice the size.
template <class Block>
DEVICE Accumulator solve(const Accumulator& n, const common::ColumnValues& minus_beta) {
  const auto coupling = [&](int level) {
    return make_block([&](int e) {
      return (fragment_row(e) ^ fragment_column(e)) >> level == 1 ? n.value[e] : 0.f;
    });
  };
  const auto corrected = [&](const Accumulator& left, const Accumulator& right,
                             const Accumulator& sum) {
    return product(Block::of(scale_columns(left, minus_beta)), Block::of(right).transposed(), sum);
  };
  Accumulator x = coupling(0);
#pragma unroll 1
  for (int level = 1; level < 4; ++level) {
    const Accumulator c = coupling(level), half = corrected(x, c, c);
    x = plus(x, corrected(half, x, half));
  }
  return x;
}

}  // namespace gdn::segments
