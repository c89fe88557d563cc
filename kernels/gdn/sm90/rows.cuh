// Per-row scalars of a warp's 16 x 16 blocks, and sums along those rows.
#pragma once

#include "common/tile.cuh"
#include "ptx/math.cuh"

namespace gdn::sm90 {

using common::Accumulator;

// One value for each of a lane's two rows.
struct RowValues {
  float slot[2];

  template <class Value>
  DEVICE static RowValues of(Value value) {
    return {value(0), value(1)};
  }

  // Sums the lane's own four elements of each row.
  DEVICE static RowValues totals(const Accumulator& block) {
    const float* x = block.value;
    return {(x[0] + x[1]) + (x[4] + x[5]), (x[2] + x[3]) + (x[6] + x[7])};
  }

  DEVICE float operator()(int element) const { return slot[common::row_slot(element)]; }
  DEVICE RowValues operator+(RowValues x) const {
    return {slot[0] + x.slot[0], slot[1] + x.slot[1]};
  }
  DEVICE RowValues operator*(RowValues x) const {
    return {slot[0] * x.slot[0], slot[1] * x.slot[1]};
  }
  DEVICE RowValues operator*(float x) const { return *this * RowValues{x, x}; }

  DEVICE Accumulator times(const Accumulator& block) const {
    return common::make_block([&](int e) { return block.value[e] * (*this)(e); });
  }

  DEVICE RowValues exp2() const { return {ptx::exp2(slot[0]), ptx::exp2(slot[1])}; }

  // Sums over the four lanes that share the rows.
  DEVICE RowValues summed() const {
    return {common::sum_lanes<4>(slot[0]), common::sum_lanes<4>(slot[1])};
  }

  // The same sums, but a lane keeps only that of its row lane % 2. `gathered` gives it both again.
  DEVICE float scattered() const { return common::sum_lanes_scattered<4>(slot); }
  DEVICE static RowValues gathered(float x) {
    return of([&](int n) { return __shfl_sync(common::kAllLanes, x, common::lane() / 2 * 2 + n); });
  }

  DEVICE void pin() { ptx::pin(slot[0]), ptx::pin(slot[1]); }
};

template <class Element>
DEVICE Accumulator load_widened(const common::BlockRow& rows, int j) {
  const common::Operand x = rows.load(j);
  return common::make_block([&](int e) { return common::widen_element<Element>(x, e); });
}

// The lane's partial dot products of 128-wide rows with those of another matrix. other(j, x)
// returns block j of that matrix, given block j of `rows`.
template <class Element, class Other>
DEVICE RowValues dot(const common::BlockRow& rows, Other other) {
  Accumulator sums = {};
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const Accumulator x = load_widened<Element>(rows, j), y = other(j, x);
    sums = common::make_block([&](int e) { return fmaf(x.value[e], y.value[e], sums.value[e]); });
  }
  return RowValues::totals(sums);
}

template <class Element>
DEVICE RowValues sum_squares(const common::BlockRow& rows) {
  return dot<Element>(rows, [](int, const Accumulator& x) { return x; }).summed();
}

}  // namespace gdn::sm90
