// Recurrent attention, for a chunk of n tokens with the state rho before it and the decay d:
//
//     context_t = d^t q_t rho + sum_{s < t} d^(t - s) (q_t.q_s) v_s
//     rho       = d^n rho + sum_s d^(n - s) q_s (x) v_s
//
// This header has those powers of d, and their derivatives. No exponent is negative.
#pragma once

#include "common/any_float.cuh"
#include "common/view.cuh"
#include "common/warp.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared.cuh"

namespace recurrent {

using common::ceil_div;
using common::lane;
using common::Quad;
using common::View;

struct Decay {
  common::AnyFloats heads;  // null for no decay

  DEVICE float power(int head, int exponent) const {
    return heads.data && exponent > 0 ? powf(heads.load(head), float(exponent)) : 1.f;
  }

  DEVICE float slope(int head, int exponent) const { return exponent * power(head, exponent - 1); }
};

// An exponent for each row of a matrix.
struct Ramp {
  int first, step;

  DEVICE int operator()(int row) const { return first + step * row; }
};

DEVICE void add_scaled(Quad& sum, float factor, const Quad& x) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.at[i] = fmaf(factor, x.at[i], sum.at[i]);
}

}  // namespace recurrent
