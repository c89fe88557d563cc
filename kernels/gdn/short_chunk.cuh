// Shared by sm80/ and sm90_fp32/, which prepare chunks of 32 tokens with one lane for each token.
#pragma once

#include "gdn/chunk.cuh"
#include "gdn/chunk_index.cuh"

namespace gdn::short_chunk {

using common::ceil_div;

constexpr int kChunk = 32;

// Given token t's scalar in lane t, gathers the scalars of the lane's two rows of a 16-token block.
struct ByRow {
  float slot[2];

  DEVICE ByRow(float x, int block) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      slot[r] = __shfl_sync(common::kAllLanes, x, 16 * block + common::fragment_row(2 * r));
    }
  }

  DEVICE float operator()(int element) const { return slot[common::row_slot(element)]; }
};

// The same for the lane's four columns.
DEVICE common::ColumnValues by_column(float x, int block) {
  common::ColumnValues values;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const int column = common::fragment_column(c % 2 + c / 2 * 4);
    values.slot[c] = __shfl_sync(common::kAllLanes, x, 16 * block + column);
  }
  return values;
}

}  // namespace gdn::short_chunk
