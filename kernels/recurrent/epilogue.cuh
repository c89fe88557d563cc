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

// The extra parameters of state_scan.cuh. They take the place of an epilogue, since that kernel
// stores its sums itself.
struct ScanEnds {
  View<const float, 4> first;  // the initial state; null for zeros
  View<float, 4> last;         // the final state; null when unwanted
  Decay decay;
  int chunk_tokens, reverse;
};

}  // namespace recurrent
