// Where a tile's step lies in an operand's tensor map (9.0). The map's axes are the operand's in
// reverse, except that with kByRows the rows, being dense, come first. It has one entry along an
// axis whose stride is zero.
#pragma once

#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"

namespace matmul {

// Just before the first load, so that all other setting up overlaps the previous kernel.
DEVICE void start_loading(const ptx::TensorMap& a, const ptx::TensorMap& b) {
  ptx::prefetch_map(a);
  ptx::prefetch_map(b);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
}

template <bool kByRows, class Operand, class Tile>
DEVICE ptx::Corner corner_of(const Operand& operand, const Tile& tile, int row, int step) {
  const int term = tile.term(step);
  return {{kByRows ? row : term, kByRows ? term : row, operand.stride[2] ? tile.addend(step) : 0,
           operand.stride[1] ? tile.inner : 0, operand.stride[0] ? tile.outer : 0}};
}

}  // namespace matmul
