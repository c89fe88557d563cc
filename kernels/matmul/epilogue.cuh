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

// Scales the terms of a, and stores the sums as they are.
struct ScaleTerms {
  View<const float, 2> term_scales;

  DEVICE auto start(int inner) const { return Keep().start(inner); }
};

template <>
inline constexpr bool kScalesTerms<ScaleTerms> = true;

// Stores a square c whose part above the diagonal will not be read, so tiles there are skipped.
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

  DEVICE Blend start(int) const { return *this; }

  // With beta = 0 the old c is not read: it may hold NaN.
  template <class Row>
  DEVICE common::Quad read(Row row, int first, int size) const {
    return beta != 0.f ? common::load_quad(row, first, size) : common::Quad{};
  }

  template <class Row>
  DEVICE void operator()(Row row, int first, int size, common::Quad x,
                         const common::Quad& old) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) x.at[i] *= alpha;
    if (beta != 0.f) {
#pragma unroll
      for (int i = 0; i < 4; ++i) x.at[i] = fmaf(beta, old.at[i], x.at[i]);
    }
    common::store_rounded(row, first, size, x);
  }

  template <class Row>
  DEVICE void operator()(Row row, int first, int size, const common::Quad& x) const {
    (*this)(row, first, size, x, read(row, first, size));
  }
};

template <>
inline constexpr bool kReadsC<Blend> = true;

// c = sum, or c += sum. For short sums into a 16-bit c, a fused epilogue is faster than Blend.
template <bool kAdd>
struct Store : Fused<kAdd ? kC : kNeither, kC>, Anywhere {
  DEVICE Store start(int, int) const { return {}; }

  template <class Element>
  DEVICE void operator()(int, int, Quads<Element>& x) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) x.c.at[i] = kAdd ? x.c.at[i] + x.sums.at[i] : x.sums.at[i];
  }
};

}  // namespace matmul
