// Turns a warp's tensor-core sums into quads along the rows of c.
//
// A lane holds pairs from eight rows, so storing straight from the accumulators would write 16 or
// 32 bytes to each. Through shared memory, eight lanes write 32 neighbouring columns.
#pragma once

#include "common/fragment.cuh"

namespace matmul {

template <class Sum>
struct alignas(16) Unloader {
  Sum slab[16][32];

  // Swizzled, to keep the stores of four rows in different banks.
  DEVICE Sum& at(int row, int column) { return slab[row][column ^ row % 4 * 8]; }

  // `blocks` lie side by side from (row, column) of the tile.
  template <int kBlocks, class Write>
  DEVICE void unload(const ptx::Sums<Sum> (&blocks)[kBlocks], int row, int column, Write write) {
#pragma unroll
    for (int j = 0; j < kBlocks; j += 2) {
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        const Sum* pair = &blocks[j + i / 8].value[i % 8];
        Sum& place = at(common::fragment_row(i % 8), i / 8 * 16 + common::fragment_column(i % 8));
        reinterpret_cast<common::Vector<Sum, 2>&>(place) = {pair[0], pair[1]};
      }
      __syncwarp();
      const int first = common::lane() % 8 * 4;
#pragma unroll 1
      for (int r = common::lane() / 8; r < 16; r += 4) {
        write(row + r, column + 16 * j + first,
              reinterpret_cast<const common::Vector<Sum, 4>&>(at(r, first)));
      }
      __syncwarp();
    }
  }
};

}  // namespace matmul
