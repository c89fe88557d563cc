// Locates a tile of 64 tokens and 64 channels in a TMA tensor map.
//
// The tensor maps have the axes [channel, head, row, end, batch], where `row` runs over a window of
// 64 tokens that stops just before token `end`. A tile of n tokens starts at row 64 - n, so the
// rest of its box hangs over the window's edge, where TMA loads zeros and stores nothing. That is
// all the masking that ragged and packed sequences need, and it keeps a neighbouring sequence's NaN
// out.
#pragma once

#include "common/tile.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/tma.cuh"

namespace gdn::sm90 {

constexpr int kWindow = 64;

// The box of the tile that starts at token `first`, where the sequence has `tokens` tokens left.
DEVICE ptx::Coordinates window(int batch, int first, int tokens, int head, int channel) {
  tokens = max(0, min(kWindow, tokens));
  return {{channel, head, kWindow - tokens, first + tokens, batch}};
}

// An empty box must never reach TMA: for a box wholly outside the tensor, TMA reads the tensor
// map's base address, which lies before the array.
DEVICE bool is_empty(const ptx::Coordinates& window) { return window.at[2] == kWindow; }

__device__ const common::Tile kZeros = {};

DEVICE void load_window(common::Tile& tile, const ptx::TensorMap& tensor_map,
                        const ptx::Coordinates& window, ptx::Mbarrier& full_barrier) {
  if (is_empty(window)) return ptx::load_bytes(&tile, &kZeros, sizeof(tile), full_barrier);
  ptx::load_box(&tile, tensor_map, window, full_barrier);
}

}  // namespace gdn::sm90
