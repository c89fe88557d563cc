// The epilogues of the low-bit products:
//
//     Gradient      float(sum) * first
//     Forward       float(sum) * first * second
//     ForwardRelu   max(float(sum) * first * second - threshold, 0)
//
// Each operation rounds on its own, so the same sum gives the same bits in every main loop. The
// kind is a template parameter, because a product with a short sum spends much of its time here.
#pragma once

#include "common/view.cuh"
#include "lowbit/codes.cuh"

namespace lowbit {

enum Kind { kGradient, kForward, kForwardRelu };

template <Kind kKind>
struct Rescale {
  Scale first, second;
  float threshold;

  // Returns the function that maps one sum to its result.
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
