// The host version of kernels/ptx/wgmma.cuh. A product completes at once, so waits do nothing.
#pragma once

#include "ptx/mma.cuh"

namespace ptx {

inline void wgmma_fence() {}
inline void wgmma_commit() {}

template <int kPending>
void wgmma_wait() {}

template <class Block, int kBlocks>
void pin(Block (&)[kBlocks]) {}

inline void pin(float&) {}
inline void pin(int&) {}

template <class Element, bool kAdd, bool kLeftTransposed = false, bool kRightTransposed = false,
          int kBlocks>
void wgmma_nt(Sums<SumOf<Element>> (&sum)[kBlocks], u64 left, u64 right) {
  executor::wgmma({sum, 16 * kBlocks, nullptr, left, right, kLeftTransposed, kRightTransposed, kAdd,
                   kOperandType<Element>});
}

template <class Element, bool kAdd, bool kPlain, int kBlocks>
void wgmma(Accumulator (&sum)[kBlocks], const Operand& left, u64 right) {
  executor::wgmma(
      {sum, 16 * kBlocks, left.pair, 0, right, false, kPlain, kAdd, kOperandType<Element>});
}

}  // namespace ptx
