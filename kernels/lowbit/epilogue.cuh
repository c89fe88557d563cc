// The epilogues of the low-bit products:
//
//     Gradient             float(sum) * first
//     Forward              float(sum) * first * second
//     ForwardRelu          max(float(sum) * first * second - threshold, 0)
//     ForwardByToken       float(sum) * token's scale * first
//     ForwardReluByToken   max(float(sum) * token's scale * first - threshold, 0)
//
// Each operation rounds on its own, so the same sum gives the same bits in every main loop. The
// kind is a template parameter, because a product with a short sum spends much of its time here.
#pragma once

#include "lowbit/codes.cuh"
#include "matmul/product.cuh"

namespace lowbit {

template <int kScales, bool kRelu>
struct Rescale {
  Scale first, second;
  float threshold;

  // Returns the function that maps one sum to its result.
  DEVICE auto start_single() const {
    return [a = first.load(), b = second.load(), threshold = threshold](auto sum) {
      float x = ptx::multiply(float(sum), a);
      if constexpr (kScales == 2) x = ptx::multiply(x, b);
      if constexpr (kRelu) x = x - threshold < 0.f ? 0.f : x - threshold;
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

// The product applies the tokens' scales, as those of its rows.
template <bool kRelu>
struct ByToken {
  common::View<const float, 2> row_scales;
  Rescale<1, kRelu> rest;

  DEVICE auto start(int inner) const { return rest.start(inner); }
};

using Gradient = Rescale<1, false>;
using Forward = Rescale<2, false>;
using ForwardRelu = Rescale<2, true>;
using ForwardByToken = ByToken<false>;
using ForwardReluByToken = ByToken<true>;

}  // namespace lowbit

namespace matmul {

template <bool kRelu>
constexpr bool kScalesRows<lowbit::ByToken<kRelu>> = true;

}  // namespace matmul
