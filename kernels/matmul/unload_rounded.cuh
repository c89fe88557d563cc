// Stores a warp's 16 rows of a tile of tiled_wgmma.cuh in bfloat16, for sums that need no epilogue.
// They are rounded before they pass through shared memory, which halves what unload.cuh would move.
#pragma once

#include "common/tile.cuh"
#include "matmul/unload.cuh"

namespace matmul {

// The rows of the tile's matrix `c` consist of aligned vectors. `unloaders` are those of all warps.
template <class Tile, int kBlocks>
DEVICE void unload_rounded(const ptx::Accumulator (&sums)[kBlocks], const Tile& tile,
                           View<BFloat16, 2> c, Unloader<float>* unloaders, int warp) {
  static_assert(4 * sizeof(*unloaders) == sizeof(common::Tile), "no warp may touch another's");
  auto& buffer = (common::Tile&)unloaders[warp / 4 * 4];
  int top = 16 * warp + lane() / 8;
  ptx::pin(top);  // or the addresses are kept from call to call, in registers that the sums need
#pragma unroll
  for (int j = 0; j < kBlocks; j += 4) {
#pragma unroll
    for (int n = 0; n < 4; ++n)
      buffer.store(warp % 4, n, common::round_block<BFloat16>(sums[j + n]));
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int r = top + 4 * n;
      const int row = tile.row + r, column = tile.column + 16 * j + lane() % 8 * 8;
      if (row < tile.call.rows && column < tile.call.columns)
        (common::Tile::Vector&)c[row].data[column] = buffer.vector(r % 64, lane() % 8);
    }
    __syncwarp();
  }
}

}  // namespace matmul
