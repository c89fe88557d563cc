// Lane and warp indices, and sums across a warp. A fixed order makes every sum deterministic.
#pragma once

#include "ptx/types.cuh"

namespace common {

constexpr u32 kAllLanes = 0xffffffffu;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE int lane() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is warp-uniform.
DEVICE int warp() { return __shfl_sync(kAllLanes, int(threadIdx.x / 32), 0); }

// All-reduce within each group of kLanes consecutive lanes. Neighbours are added first.
template <int kLanes = 32>
DEVICE float sum_lanes(float x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

// Reduce-scatter: lane l of each group of kLanes gets the group's sum of x[l % kCount]. Each step
// halves the values that a lane holds, which takes about kCount shuffles in all. Summing each value
// on its own would take kCount log2(kLanes).
template <int kLanes, int kCount, int kDistance = 1>
DEVICE float sum_lanes_scattered(const float (&x)[kCount]) {
  static_assert(kCount * kDistance <= kLanes);
  if constexpr (kCount == 1) {
    float sum = x[0];
#pragma unroll
    for (int distance = kDistance; distance < kLanes; distance *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    return sum;
  } else {
    const bool odd = lane() & kDistance;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float sent = odd ? x[2 * i] : x[2 * i + 1];
      kept[i] = (odd ? x[2 * i + 1] : x[2 * i]) + __shfl_xor_sync(kAllLanes, sent, kDistance);
    }
    return sum_lanes_scattered<kLanes, kCount / 2, 2 * kDistance>(kept);
  }
}

// Inclusive prefix sum across the warp.
DEVICE float running_sum(float x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float below = __shfl_up_sync(kAllLanes, x, distance);
    if (lane() >= distance) x += below;
  }
  return x;
}

}  // namespace common
