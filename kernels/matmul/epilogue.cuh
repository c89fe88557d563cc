// The epilogues of MatmulPlan and of split products.
#pragma once

#include "matmul/product.cuh"

namespace matmul {

// The parts of a split product are stored as they are; add_splits.cuh finishes them.
struct Keep {
  DEVICE auto start(int) const {
    return [](auto row, int first, int size, const auto& sums) {
      common::store_quad(row, first, size, sums);
    };
  }
};

// For a square c of which the part above the diagonal will not be read.
struct KeepLower {
  DEVICE auto start(int) const {
    return [](auto row, int first, int size, const common::Quad& sums) {
      common::store_rounded(row, first, size, sums);
    };
  }
};

template <>
inline constexpr bool kLowerOnly<KeepLower> = true;

// c = alpha * sum + beta * c
struct Blend {
  float alpha, beta;

  DEVICE auto start(int) const {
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
