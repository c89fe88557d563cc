// A block of Halves with one float32 scale (8.0), so that it has Half's digits at any size. It has
// the members and the products of a Block.
#pragma once

#include "common/block.cuh"
#include "common/range.cuh"

namespace common {

struct ScaledBlock {
  using Halves = Block<1, Half>;

  Halves halves;
  float scale;  // a power of two, the same in every lane

  DEVICE static ScaledBlock of(const Accumulator& x) {
    const float gain = gain_for(max_lanes(largest_in_lane(x)));
    return {Halves::of(scaled(x, gain)), inverse_of_power(gain)};
  }

  DEVICE Accumulator widened() const { return scaled(halves.widened(), scale); }
  DEVICE ScaledBlock transposed() const { return {halves.transposed(), scale}; }
};

DEVICE Accumulator product(const ScaledBlock& left, const ScaledBlock::Halves& right,
                           const Accumulator& sum = {}) {
  const Accumulator x = product(left.halves, right);
  return make_block([&](int e) { return fmaf(x.value[e], left.scale, sum.value[e]); });
}

DEVICE Accumulator product(const ScaledBlock::Halves& left, const ScaledBlock& right,
                           const Accumulator& sum = {}) {
  return product(ScaledBlock{left, right.scale}, right.halves, sum);
}

DEVICE Accumulator product(const ScaledBlock& left, const ScaledBlock& right,
                           const Accumulator& sum = {}) {
  return product(ScaledBlock{left.halves, left.scale * right.scale}, right.halves, sum);
}

}  // namespace common
