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

// c = sum + d^ramp(row) * the sum of `count` float32 parts, whose rows are dense and aligned.
struct AddParts : matmul::Fused<matmul::kNeither, matmul::kC> {
  View<const float, 5> parts;  // [part, batch, head, row, column]
  Decay decay;
  Ramp ramp;
  int count;

  struct Function {
    const AddParts& epilogue;
    const View<const float, 2> first_part;
    const int head;

    struct Row {
      const float* first_part;
      float weight;
    };

    DEVICE Row row(int r) const {
      return {first_part[r].data, epilogue.decay.power(head, epilogue.ramp(r))};
    }
    DEVICE int column(int n) const { return n; }

    template <class Element>
    DEVICE void operator()(const Row& row, int column, matmul::Quads<Element>& x) const {
      const float* part = row.first_part + column;
      Quad sum = *(const Quad*)part;
#pragma unroll 1
      for (int i = 1; i < epilogue.count; ++i) {
        ptx::walk(part, epilogue.parts.stride[0]);
        add_scaled(sum, 1.f, *(const Quad*)part);
      }
      x.c = x.sums;
      add_scaled(x.c, row.weight, sum);
    }
  };

  DEVICE Function start(int batch, int head) const { return {*this, parts[0][batch][head], head}; }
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
