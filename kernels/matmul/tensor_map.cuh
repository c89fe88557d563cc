// What the TMA producers of the matrix products share (9.0).
#pragma once

#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"

namespace matmul {

// Call this just before the first load, so that all other setup overlaps the previous kernel (PDL).
DEVICE void start_loading(const ptx::TensorMap& a, const ptx::TensorMap& b) {
  ptx::prefetch_tensor_map(a);
  ptx::prefetch_tensor_map(b);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
}

// The coordinates of a tile's step in an operand's tensor map. The map's axes are the operand's in
// reverse, except that with kByRows the rows are dense and so come first. An axis whose stride is
// zero has only one entry in the map.
template <bool kByRows, class Operand, class Tile>
DEVICE ptx::Coordinates corner_of(const Operand& operand, const Tile& tile, int row, int step) {
  const int term = tile.term(step);
  return {{kByRows ? row : term, kByRows ? term : row, operand.stride[2] ? tile.addend(step) : 0,
           operand.stride[1] ? tile.inner : 0, operand.stride[0] ? tile.outer : 0}};
}

}  // namespace matmul
