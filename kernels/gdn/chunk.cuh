// Shared by the tensor-core kernels: a chunk's gates and norms, and the inverse of a 16 x 16 block.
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

// Converts a gate to base 2. A reset (a hugely negative gate) is clamped to a decay of 2^-128,
// which exp2 flushes to zero; unclamped, it would swallow the small gates after it in the running
// sum. A NaN passes through.
DEVICE float clamped_log2(float gate) {
  constexpr float kLog2E = 1.44269504f, kLowest = -128.f;
  return gate * kLog2E < kLowest ? kLowest : gate * kLog2E;
}

// The factor that normalises a row. A row of zeros gets 0, because the 1000 that the epsilon would
// give it could overflow a Half operand.
DEVICE float row_scale(float squares) { return squares == 0.f ? 0.f : inverse_norm(squares); }

// Whether an element lies in an off-diagonal quarter of a diagonal square of size 2 << level, and
// so couples that square's two halves.
DEVICE bool couples(int element, int level) {
  return (fragment_row(element) ^ fragment_column(element)) >> level == 1;
}

// Computes (I - n)^-1 by doubling. If X inverts the diagonal squares of one size and C couples them
// in pairs, then X + X C X inverts those of twice the size. `n` must be zero above the diagonal;
// the diagonal itself is ignored. The products' operands are rounded to Half.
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
