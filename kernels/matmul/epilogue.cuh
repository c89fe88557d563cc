// The epilogue of MatmulPlan: c = alpha * sum + beta * c.
#pragma once

#include "common/view.cuh"

namespace matmul {

struct Blend {
  float alpha, beta;

  DEVICE auto start() const {
    return [alpha = alpha, beta = beta](auto row, int first, int size, common::Quad x) {
#pragma unroll
      for (int i = 0; i < 4; ++i) x.at[i] *= alpha;
      // With beta = 0 the old c is not read: it may hold NaN.
      if (beta != 0.f) {
        const common::Quad old = common::load_quad(row, first, size);
#pragma unroll
        for (int i = 0; i < 4; ++i) x.at[i] = fmaf(beta, old.at[i], x.at[i]);
      }
      common::store_rounded(row, first, size, x);
    };
  }
};

}  // namespace matmul
