// Where a tile of 64 tokens and 64 channels lies in a tensor map.
//
// The maps have the axes [channel, head, row, end, batch], where `row` runs over a window of 64
// tokens that stops just before token `end`. A tile of n tokens starts at row 64 - n, so the rest
// of its box hangs over the window's edge: it is loaded as zeros and not stored. That is all the
// masking that ragged and packed sequences need, and it keeps a neighbour's NaN out.
#pragma once

#include "common/tile.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/tma.cuh"

namespace gdn::sm90 {

constexpr int kWindow = 64;

// Of the tokens from `first` on, of which `tokens` are the sequence's.
DEVICE ptx::Corner window(int batch, int first, int tokens, int head, int channel) {
  tokens = max(0, min(kWindow, tokens));
  return {{channel, head, kWindow - tokens, first + tokens, batch}};
}

// TMA must not see such a box: with nothing inside the tensor it reads the map's base address,
// which lies before the array.
DEVICE bool is_empty(const ptx::Corner& window) { return window.at[2] == kWindow; }

__device__ const common::Tile kZeros = {};

DEVICE void load_window(common::Tile& tile, const ptx::TensorMap& map, const ptx::Corner& window,
                        ptx::Mbarrier& loaded) {
  if (is_empty(window)) return ptx::load_bytes(&tile, &kZeros, sizeof(tile), loaded);
  ptx::load_box(&tile, map, window, loaded);
}

}  // namespace gdn::sm90
