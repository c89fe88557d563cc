// The host version of kernels/ptx/wgmma.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline void wgmma_fence() {}
inline void wgmma_commit() {}

template <int kPending>
void wgmma_wait() {}

template <class Block, int kBlocks>
void pin(Block (&)[kBlocks]) {}

template <class Element, bool kAdd>
void wgmma_nt(Accumulator (&sum)[4], u64 left, u64 right) {
  executor::wgmma({sum->value, 64, nullptr, left, right, false, kAdd, kSame<Element, BFloat16>});
}

template <class Element, bool kAdd>
void wgmma_nt(Accumulator (&sum)[4], const Operand& left, u64 right) {
  executor::wgmma({sum->value, 64, left.pair, 0, right, false, kAdd, kSame<Element, BFloat16>});
}

template <class Element>
void wgmma_nn(Accumulator (&sum)[8], const Operand& left, u64 right) {
  executor::wgmma({sum->value, 128, left.pair, 0, right, true, true, kSame<Element, BFloat16>});
}

}  // namespace ptx
