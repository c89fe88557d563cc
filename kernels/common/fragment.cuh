// The fragment layout of mma.sync and wgmma: which lane holds which element of a 16 x 16 block.
// With r = lane / 4 and c = 2 (lane % 4), a lane's eight elements are numbered:
//
//                 column c   c + 1   c + 8   c + 9
//     row r              0       1       4       5
//     row r + 8          2       3       6       7
//
// Accumulator::value follows these numbers, and Operand::pair[i] holds elements 2i and 2i + 1.
// So a result, once rounded, is the next product's left operand without moving between lanes.
#pragma once

#include "common/element.cuh"
#include "common/warp.cuh"

namespace common {

using ptx::Accumulator;
using ptx::Operand;

// Which of the lane's two rows, and which of its four columns, an element is in.
DEVICE int row_slot(int element) { return element / 2 % 2; }
DEVICE int column_slot(int element) { return element % 2 + element / 4 * 2; }

// An element's row and column within the block.
DEVICE int fragment_row(int element) { return lane() / 4 + 8 * row_slot(element); }
DEVICE int fragment_column(int element) { return lane() % 4 * 2 + element % 2 + element / 4 * 8; }

// The block whose element e is value(e).
template <class Function>
DEVICE Accumulator make_block(Function value) {
  Accumulator block;
#pragma unroll
  for (int e = 0; e < 8; ++e) block.value[e] = value(e);
  return block;
}

template <class Element>
DEVICE Operand round_block(const Accumulator& block) {
  Operand rounded;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rounded.pair[i] = narrow_pair<Element>(block.value[2 * i], block.value[2 * i + 1]);
  }
  return rounded;
}

template <class Element>
DEVICE float widen_element(const Operand& block, int element) {
  return widen_from_pair<Element>(block.pair[element / 2], element % 2);
}

// A lane's four entries of a vector that runs along a block's columns.
struct alignas(16) ColumnValues {
  float slot[4];

  DEVICE float operator()(int element) const { return slot[column_slot(element)]; }

  DEVICE ColumnValues operator+(const ColumnValues& x) const {
    return {slot[0] + x.slot[0], slot[1] + x.slot[1], slot[2] + x.slot[2], slot[3] + x.slot[3]};
  }

  DEVICE ColumnValues operator*(const ColumnValues& x) const {
    return {slot[0] * x.slot[0], slot[1] * x.slot[1], slot[2] * x.slot[2], slot[3] * x.slot[3]};
  }
};

DEVICE Accumulator scale_columns(const Accumulator& block, const ColumnValues& factor) {
  return make_block([&](int e) { return block.value[e] * factor(e); });
}

// A vector in shared memory, ordered so that one load fetches a lane's entries for a block.
template <int kSize>
struct ColumnVector {
  ColumnValues stored[kSize / 4];

  DEVICE float& operator[](u32 i) {
    return stored[i / 16 * 4 + i % 8 / 2].slot[i % 2 + i % 16 / 8 * 2];
  }

  DEVICE ColumnValues for_block(int block) const { return stored[4 * block + lane() % 4]; }
};

}  // namespace common
