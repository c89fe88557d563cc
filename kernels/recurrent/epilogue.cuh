// The epilogue that carries a state across a chunk: c = sum + d^tokens c, with the head's own d.
#pragma once

#include "matmul/epilogue.cuh"
#include "recurrent/decay.cuh"

namespace recurrent {

struct Carry {
  Decay decay;
  i64 tokens;

  DEVICE auto start(int head) const {
    return matmul::Blend{1.f, decay.power(head, tokens)}.start(head);
  }
};

}  // namespace recurrent
