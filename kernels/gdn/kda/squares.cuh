// A matrix with a row for each of 64 tokens, which wgmma can reduce over either axis (9.0).
#pragma once

#include "common/block.cuh"
#include "common/tile.cuh"

namespace gdn::kda {

// Its 8 x 8 squares are ordered column by column, so that what prepare.cuh writes in one step is
// contiguous in device memory.
template <int kColumnBlocks>
struct SquareColumns {
  u32 stored[2 * kColumnBlocks][64 / 8][32];
  static constexpr int kNextRows = sizeof(stored[0][0]), kNextColumns = sizeof(stored[0]);

  // Stores the warp's block at row 16 j and column 16 i.
  DEVICE void store(int j, int i, const common::Block<1>& block) {
#pragma unroll
    for (int n = 0; n < 4; ++n)
      stored[2 * i + n / 2][2 * j + n % 2][common::lane()] = block.limb[0].pair[n];
  }
};

// Issues and commits sum (+)= left * right^T, or left * right with kOverRows. `left` is in
// registers.
template <bool kOverRows, bool kAdd = true, int kSums, int kTerms, int kColumnBlocks>
DEVICE void start_product(common::Accumulator (&sum)[kSums], const common::Operand (&left)[kTerms],
                          const SquareColumns<kColumnBlocks>& right) {
  using Right = SquareColumns<kColumnBlocks>;
  constexpr int kNextTerms = kOverRows ? Right::kNextRows : Right::kNextColumns;
  constexpr int kNextResults = kOverRows ? Right::kNextColumns : Right::kNextRows;
  const common::Steps steps(common::squares_descriptor(&right, kNextResults, kNextTerms));
  ptx::wgmma_fence();
  ptx::wgmma<BFloat16, kAdd, kOverRows>(sum, left[0], steps + 0);
#pragma unroll
  for (int n = 1; n < kTerms; ++n)
    ptx::wgmma<BFloat16, true, kOverRows>(sum, left[n], steps + 2 * n * kNextTerms / 16);
  ptx::wgmma_commit();
}

}  // namespace gdn::kda
