// The Dragon Hatchling layer, as fused epilogues of its matrix products (matmul/fused.cuh):
//
//     X = relu(x Ex)        Q = rope(X)        a = recurrent_attention(Q, x)
//     Y = dropout(X * relu(LN(a) Ey))          z = sum over heads of Y U
//
//     product      epilogue        c                           twin
//     x Ex         Encode          X                           Q
//     LN(a) Ey     Gate            Y                           X is read
//     dz U^T       GateBackward    Y becomes d(LN(a) Ey)       X becomes the gate's share of dX
//     W Q          EncodeBackward  that share becomes d(x Ex)
//
// W Q is the attention's dQ. A row of these arrays is a token, and a column a neuron. Everything
// between a product's sums and its stores is float32.
//
// The norms (norms.cuh) follow the products whose rows are D wide, each as a NormEpilogue:
//
//     product              norm
//     P x                  ContextNorm; P x is the attention of one chunk
//     Y U                  OutputNorm, or in the backward pass OutputNormBackward
//     d(LN(a) Ey) Ey^T     ContextNormBackward
//
// A backward pass that is given a and z has neither of the first two products, and takes their
// norms as the prologue of x Ex. Long rows, and an attention of several chunks, use norm_alone.cuh.
#pragma once

#include "bdh/dropout.cuh"
#include "bdh/norms.cuh"
#include "bdh/rope.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/rows.cuh"

namespace bdh {

using common::Quad;
using matmul::Fused;
using matmul::Quads;

DEVICE float relu(float x) { return ptx::max_or_nan(x, 0.f); }

// Where X was zero, its gradient is this, which no sum with +0 can be. So X need not be kept.
constexpr u32 kInactive = 0x80000000u;  // -0

// The tables of rope_tables.cuh.
struct Angles {
  View<const i64, 2> positions;  // [outer, row]
  const u64* frequencies;
};

// A function that turns its quads.
struct Turning {
  using Frequencies = common::Vector<u64, 2>;

  const i64* positions;
  const u64* frequencies;

  DEVICE Turning(const Angles& angles, int outer)
      : positions(angles.positions[outer].data), frequencies(angles.frequencies) {}

  DEVICE i64 row(int r) const { return positions[r]; }
  DEVICE Frequencies column(int n) const { return *(const Frequencies*)(frequencies + u32(n) / 2); }
};

struct Encode : Fused<matmul::kNeither, matmul::kBoth> {
  void* twin;
  Angles angles;

  struct Function : Turning {
    using Turning::Turning;

    template <class Element>
    DEVICE void operator()(i64 position, const Frequencies& frequencies, Quads<Element>& x) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) x.twin.at[i] = x.c.at[i] = relu(x.sums.at[i]);
#pragma unroll
      for (int p = 0; p < 2; ++p)
        Turn::of<Element>(position, frequencies.at[p])
            .apply(x.twin.at[2 * p], x.twin.at[2 * p + 1]);
    }
  };

  DEVICE Function start(int outer, int) const { return {angles, outer}; }
};

template <class Context, class Output>
struct EncodeWithNorms : Encode {
  Context context;
  Output output;

  template <int kRegisters>
  DEVICE void prologue(i64 warp, i64 warps) const {
    apply_norm_in_turns<kRegisters>(context, warp, warps);
    apply_norm_in_turns<kRegisters>(output, warp, warps);
  }
};

template <bool kDrops>
struct Gate : Fused<matmul::kTwin, matmul::kC> {
  void* twin;
  Dropout dropout;

  struct Function {
    Mask mask;

    DEVICE int row(int r) const { return r; }
    DEVICE int column(int n) const { return n; }

    template <class Element>
    DEVICE void operator()(int token, int neuron, Quads<Element>& x) const {
      const Quad factors = kDrops ? mask.factors(token, neuron) : Quad{1.f, 1.f, 1.f, 1.f};
#pragma unroll
      for (int i = 0; i < 4; ++i) x.c.at[i] = x.twin.at[i] * relu(x.sums.at[i]) * factors.at[i];
    }
  };

  DEVICE Function start(int, int head) const { return {Mask(dropout, head)}; }
};

// Y is positive exactly where X and the gate both fired and dropout kept them, and Y / X is then
// the gate. So neither the gate's product nor the mask is needed again.
struct GateBackward : Fused<matmul::kBoth, matmul::kBoth>, matmul::Anywhere {
  void* twin;
  float dropout_scale;

  DEVICE GateBackward start(int, int) const { return *this; }

  template <class Element>
  DEVICE void operator()(int, int, Quads<Element>& quads) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float x = quads.twin.at[i], y = quads.c.at[i], dy = y > 0.f ? quads.sums.at[i] : 0.f;
      const float dx = ptx::multiply(dy, y * ptx::reciprocal(x)) + 0.f;
      quads.c.at[i] = dy * x * dropout_scale;
      quads.twin.at[i] = x > 0.f ? dx : __uint_as_float(kInactive);
    }
  }
};

struct EncodeBackward : Fused<matmul::kC, matmul::kC> {
  Angles angles;

  struct Function : Turning {
    using Turning::Turning;

    template <class Element>
    DEVICE void operator()(i64 position, const Frequencies& frequencies, Quads<Element>& x) const {
#pragma unroll
      for (int p = 0; p < 2; ++p) {
        const Turn turn = Turn::of<Element>(position, frequencies.at[p]);
        turn.reversed().apply(x.sums.at[2 * p], x.sums.at[2 * p + 1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        x.c.at[i] = __float_as_uint(x.c.at[i]) == kInactive ? 0.f : x.c.at[i] + x.sums.at[i];
    }
  };

  DEVICE Function start(int outer, int) const { return {angles, outer}; }
};

// The product has a matrix for each batch row, or one for all of them.
template <class Norm>
struct NormEpilogue : matmul::RowEpilogue {
  static constexpr int kColumns = Norm::kWidth;
  u32* arrivals;
  Norm norm;

  static constexpr int rows_at_once(int registers) { return rows_that_fit<Norm>(registers); }

  template <int kRows>
  DEVICE void finish(int batch, int head, int first, int end) const {
    const int before = batch * norm.extent.tokens;
    apply_norm<kRows>(norm, head, before + first, before + end);
  }
};

}  // namespace bdh
