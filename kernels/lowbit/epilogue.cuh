// The epilogues of the low-bit products: float(sum) * first, then * second, then max(that -
// threshold, 0), as far as the kind goes. Each step rounds on its own, so every main loop gives the
// same bits. The steps are chosen at compile time, since a short sum spends much of its time here.
#pragma once

#include "common/view.cuh"
#include "lowbit/codes.cuh"

namespace lowbit {

enum Kind { kGradient, kForward, kForwardRelu };

template <Kind kKind>
struct Rescale {
  Scale first, second;
  float threshold;

  // The function from one sum to its result.
  DEVICE auto start_single() const {
    return [a = first.load(), b = second.load(), threshold = threshold](auto sum) {
      float x = ptx::multiply(float(sum), a);
      if constexpr (kKind != kGradient) x = ptx::multiply(x, b);
      if constexpr (kKind == kForwardRelu) x = x - threshold < 0.f ? 0.f : x - threshold;
      return x;
    };
  }

  DEVICE auto start(int) const {
    return [finish = start_single()](auto row, int first, int size, const auto& sums) {
      common::Quad x;
#pragma unroll
      for (int i = 0; i < 4; ++i) x.at[i] = finish(sums.at[i]);
      common::store_rounded(row, first, size, x);
    };
  }
};

using Gradient = Rescale<kGradient>;
using Forward = Rescale<kForward>;
using ForwardRelu = Rescale<kForwardRelu>;

}  // namespace lowbit
