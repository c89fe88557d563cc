// Recurrent attention, for a chunk of n tokens with the state rho before it and the decay d:
//
//     context_t = d^t q_t rho + sum_{s < t} d^(t - s) (q_t.q_s) v_s
//     rho       = d^n rho + sum_s d^(n - s) q_s (x) v_s
//
// (x) is the outer product. This header computes those powers of d and their derivatives. No
// exponent is negative.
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
  common::AnyFloats heads;  // each head's d; null for no decay

  DEVICE float power(int head, int exponent) const {
    return heads.data && exponent > 0 ? powf(heads.load(head), float(exponent)) : 1.f;
  }

  // The derivative of `power` with respect to d.
  DEVICE float derivative(int head, int exponent) const {
    return exponent * power(head, exponent - 1);
  }
};

// Gives each row of a matrix an exponent that is linear in the row's index.
struct Ramp {
  int first, step;

  DEVICE int operator()(int row) const { return first + step * row; }
};

}  // namespace recurrent
