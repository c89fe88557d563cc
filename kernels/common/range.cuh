// Keeps Half operands within their range. A number is multiplied by a power of two, its gain,
// before it is rounded, and the product's sum by the inverse. Neither changes a digit.
//
// A gain brings a bound to between 2^14 and 2^15. Numbers down to 2^-28 of that bound are then
// normal, so the bound need not be tight.
#pragma once

#include "common/fragment.cuh"
#include "ptx/half_pairs.cuh"
#include "ptx/reduce.cuh"

namespace common {

// The largest power of two that is at most |x|, and x over that.
DEVICE float power_of(float x) { return __uint_as_float(__float_as_uint(x) & 0x7f800000); }
DEVICE float mantissa_of(float x) {
  return __uint_as_float((__float_as_uint(x) & 0x807fffff) | 0x3f800000);
}

DEVICE float inverse_of_power(float power) {
  return __uint_as_float(0x7f000000 - __float_as_uint(power));
}

// At most 2^60, since gains are multiplied with each other and with their inverses. It is a normal
// number even for a bound that is not finite.
DEVICE float gain_for(float bound) {
  constexpr u32 kLeastBound = u32(127 + 14 - 60) << 23;
  const u32 power = max(__float_as_uint(power_of(bound)), kLeastBound);
  return __uint_as_float((u32(2 * 127 + 14) << 23) - power);
}

// The warp's largest x. None may be negative, since their bits are compared.
DEVICE float max_lanes(float x) {
#if DRAGONRT_ARCH >= 80
  return __uint_as_float(ptx::max_over_warp(__float_as_uint(x)));
#else
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
#endif
}

// The largest magnitude among a lane's elements. Like the functions below, it passes over a NaN.
DEVICE float largest_in_lane(const Accumulator& block) {
  const auto pair = [&](int e) { return fmaxf(fabsf(block.value[e]), fabsf(block.value[e + 1])); };
  return fmaxf(fmaxf(pair(0), pair(2)), fmaxf(pair(4), pair(6)));
}

// The largest magnitude in a warp's blocks.
template <int kCount>
DEVICE float largest(const Accumulator (&blocks)[kCount]) {
  float most = largest_in_lane(blocks[0]);
#pragma unroll
  for (int j = 1; j < kCount; ++j) most = fmaxf(most, largest_in_lane(blocks[j]));
  return max_lanes(most);
}

// The same for blocks of Halves (8.0).
template <int kCount>
DEVICE float largest(const Operand (&blocks)[kCount]) {
  Operand most = blocks[0];
#pragma unroll
  for (int i = 4; i < 4 * kCount; ++i) {
    most.pair[i % 4] = ptx::larger_magnitudes(most.pair[i % 4], blocks[i / 4].pair[i % 4]);
  }
  const u32 pair = ptx::larger_magnitudes(ptx::larger_magnitudes(most.pair[0], most.pair[1]),
                                          ptx::larger_magnitudes(most.pair[2], most.pair[3]));
  return max_lanes(fmaxf(widen_from_pair<Half>(pair, 0), widen_from_pair<Half>(pair, 1)));
}

DEVICE Accumulator scaled(const Accumulator& block, float factor) {
  return make_block([&](int e) { return block.value[e] * factor; });
}

DEVICE ColumnValues scaled(const ColumnValues& x, float factor) {
  return x * ColumnValues{factor, factor, factor, factor};
}

// Halves times a pair of equal Halves (8.0).
DEVICE Operand scaled(const Operand& block, u32 factors) {
  Operand product;
#pragma unroll
  for (int i = 0; i < 4; ++i) product.pair[i] = ptx::multiply_half_pairs(block.pair[i], factors);
  return product;
}

}  // namespace common
