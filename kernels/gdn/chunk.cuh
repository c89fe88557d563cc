// What the two tensor-core designs share: a chunk's gates and norms, and the inverse of a block.
#pragma once

#include "common/fragment.cuh"
#include "gdn/call.cuh"
#include "ptx/math.cuh"
#include "ptx/matrix.cuh"
#include "ptx/mma.cuh"

namespace gdn {

using common::Accumulator;
using common::fragment_column;
using common::fragment_row;
using common::make_block;
using common::Operand;
using common::round_block;

// A reset counts as a decay of 2^-128, which exp2 flushes to zero. Unclamped, it would swallow the
// small gates after it in the running sum. A NaN passes.
DEVICE float clamped_log2(float gate) {
  constexpr float kLog2E = 1.44269504f, kLowest = -128.f;
  return gate * kLog2E < kLowest ? kLowest : gate * kLog2E;
}

// A row of zeros needs no scale, and its scale of 1000 could overflow a Half operand.
DEVICE float row_scale(float squares) { return squares == 0.f ? 0.f : inverse_norm(squares); }

// Whether an element couples the two halves of a diagonal square of size 2 << level.
DEVICE bool couples(int element, int level) {
  return (fragment_row(element) ^ fragment_column(element)) >> level == 1;
}

// (I - n)^-1 by doubling: with X the inverse of the squares of one size and C what
// couples them in pairs, X + X C X is the inverse of the next size. `n` is zero above the
// diagonal; the diagonal itself is ignored.
DEVICE Accumulator invert_diagonal_block(const Accumulator& n) {
  Accumulator inverse = make_block([&](int e) {
    return fragment_row(e) == fragment_column(e) ? 1.f : couples(e, 0) ? n.value[e] : 0.f;
  });
#pragma unroll
  for (int level = 1; level < 4; ++level) {
    const Operand coupling = ptx::transpose_matrices(
        round_block<Half>(make_block([&](int e) { return couples(e, level) ? n.value[e] : 0.f; })));
    const Operand x = round_block<Half>(inverse);
    inverse = ptx::mma<Half>(round_block<Half>(ptx::mma<Half>(x, coupling)),
                             ptx::transpose_matrices(x), inverse);
  }
  return inverse;
}

}  // namespace gdn
