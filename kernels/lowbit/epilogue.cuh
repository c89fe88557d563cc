// The epilogue of the low-bit products: (float(sum) * first) * second, then max(that - threshold,
// 0) if asked. Each step rounds on its own, so every main loop gives the same bits.
#pragma once

#include "common/view.cuh"
#include "lowbit/codes.cuh"

namespace lowbit {

struct Rescale {
  Scale first, second;
  float threshold;
  int relu;

  // The function from one sum to its result.
  DEVICE auto start_single() const {
    return [a = first.load(), b = second.load(), threshold = threshold, relu = relu](auto sum) {
      const float x = ptx::multiply(ptx::multiply(float(sum), a), b);
      const float above = x - threshold;
      return !relu ? x : above < 0.f ? 0.f : above;
    };
  }

  DEVICE auto start() const {
    return [finish = start_single()](auto row, int first, int size, const auto& sums) {
      common::Quad x;
#pragma unroll
      for (int i = 0; i < 4; ++i) x.at[i] = finish(sums.at[i]);
      common::store_rounded(row, first, size, x);
    };
  }
};

}  // namespace lowbit
