// The epilogues that recurrent attention gives to the matrix products (matmul/product.cuh).
#pragma once

#include "matmul/epilogue.cuh"
#include "recurrent/decay.cuh"

namespace recurrent {

// Carries a state across a chunk: c = sum + d^tokens c, with the head's own d.
struct Carry {
  Decay decay;
  i64 tokens;

  DEVICE auto start(int head) const {
    return matmul::Blend{1.f, decay.power(head, tokens)}.start(head);
  }
};

// c = sum + d^ramp(r) rows[r]
struct AddWeighed : matmul::Fused<matmul::kNeither, matmul::kC> {
  View<const float, 4> rows;  // [batch, head, row, column], dense and aligned
  Decay decay;
  Ramp ramp;

  struct Function {
    const AddWeighed& epilogue;
    const View<const float, 2> rows;
    const int head;

    struct Row {
      const float* values;
      float weight;
    };

    DEVICE Row row(int r) const {
      return {rows[r].data, epilogue.decay.power(head, epilogue.ramp(r))};
    }
    DEVICE int column(int n) const { return n; }

    template <class Element>
    DEVICE void operator()(const Row& row, int column, matmul::Quads<Element>& x) const {
      Quad values;
      ptx::load_read_only(values.at, row.values + column);
      x.c = x.sums;
      add_scaled(x.c, row.weight, values);
    }
  };

  DEVICE Function start(int batch, int head) const { return {*this, rows[batch][head], head}; }
};

// The extra parameters of state_scan.cuh. They take the place of an epilogue, since that kernel
// stores its sums itself.
struct ScanEnds {
  View<const float, 4> first;  // the initial state; null for zeros
  View<float, 4> last;         // the final state; null when unwanted
  Decay decay;
  int chunk_tokens, reverse;
};

}  // namespace recurrent
