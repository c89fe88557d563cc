// T = (I - N)^-1 for a strictly lower triangular 64 x 64 matrix N, in 16 x 16 blocks. This N is
// that of chunk_mma.cuh times -beta. Warp w of a warpgroup holds block column w of N, transposed,
// and gets block row w of T.
//
// Every intermediate is the exact inverse of a part of I - N, so none outgrows the result. The
// power series I + N + N^2 + ... would be shorter, but its terms reach 1e18 on a repeated key.
//
// This file avoids mma.sync, which does not issue while any warp has a wgmma queued. The scan
// nearly always has one.
#pragma once

#include "common/tile.cuh"
#include "gdn/chunk.cuh"

namespace gdn::sm90 {

// A diagonal block of N, stored by columns. The fifth quad of each column and `padding` spread the
// accesses over the banks.
struct DiagonalBlock {
  common::Quad columns[16][5], padding;

  DEVICE void store(const Accumulator& transposed) {
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      const bool above_diagonal = e == 2;
      auto* pairs = reinterpret_cast<common::Vector<float, 2>*>(columns[fragment_row(e)]);
      if (!above_diagonal)
        pairs[fragment_column(e) / 2] = {transposed.value[e], transposed.value[e + 1]};
    }
  }

  // Finds columns c and c + 8 of (I - block)^-1, by forward substitution in float32.
  DEVICE void invert(int c, float (&left)[16], float (&right)[16]) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) left[i] = i < 8 && i == c, right[i] = i >= 8 && i == c + 8;
#pragma unroll
    for (int j = 0; j < 15; ++j) {
#pragma unroll
      for (int quad = (j + 1) / 4; quad < 4; ++quad) {
        const common::Quad n = columns[j][quad];
#pragma unroll
        for (int i = 4 * quad; i < 4 * quad + 4; ++i) {
          if (i > j) left[i] = fmaf(n.at[i % 4], left[j], left[i]);
          if (i > j && j >= 8) right[i] = fmaf(n.at[i % 4], right[j], right[i]);
        }
      }
    }
  }
};

// One warp inverts all four diagonal blocks, with eight lanes for each. If each warp took its own
// block, the loads would cost four times the shared-memory bandwidth, of which wgmma leaves little.
DEVICE void invert_diagonal(common::Tile& triangle, const DiagonalBlock (&blocks)[4]) {
  const int block = lane() / 8, c = lane() % 8;
  float columns[2][16];
  blocks[block].invert(c, columns[0], columns[1]);
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const Operand x =
        round_block<Half>(make_block([&](int e) { return columns[n / 2][n % 2 * 8 + e]; }));
    triangle.vector(16 * block + n / 2 * 8 + lane() % 8, 2 * block + n % 2) = {
        x.pair[0], x.pair[1], x.pair[2], x.pair[3]};
  }
}

// The tile through which the warps exchange blocks, transposed and in Half: those of N below the
// diagonal, and those of T on it.
struct Triangle {
  common::Tile& tile;
  const int warp;

  // Stores block (j, w) of N, where w is the warp.
  DEVICE void store(int j, const Accumulator& transposed) {
    tile.store(warp, j, round_block<Half>(transposed));
  }

  // Solves T (I - N) = I from the right, so that no warp needs another's row:
  //     T[w][j] = (I[w][j] + sum_{m > j} T[w][m] N[m][j]) T[j][j]
  template <class Element>
  DEVICE void solve(Operand (&result)[4]) {
    Operand row[4];
    row[3] = tile.load_transposed(3, 3);
#pragma unroll
    for (u32& pair : row[3].pair) pair = warp == 3 ? pair : 0;
    result[3] = round_block<Element>(
        make_block([&](int e) { return common::widen_element<Half>(row[3], e); }));
#pragma unroll
    for (int j = 2; j >= 0; --j) {
      Accumulator sum[1] = {make_block(
          [&](int e) { return float(j == warp && fragment_row(e) == fragment_column(e)); })};
      begin(sum, row[j + 1]);
#pragma unroll
      for (int m = 3; m > j; --m) ptx::wgmma<Half, true, false>(sum, row[m], block(m, j));
      end(sum);

      Operand left = round_block<Half>(sum[0]);
      begin(sum, left);
      ptx::wgmma<Half, false, false>(sum, left, block(j, j));
      end(sum);
      row[j] = round_block<Half>(sum[0]);
      result[j] = round_block<Element>(sum[0]);
    }
  }

 private:
  DEVICE u64 block(int i, int j) const {
    return tile.descriptor() + common::Tile::row_step(j) + common::Tile::column_step(i);
  }

  DEVICE static void begin(Accumulator (&sum)[1], Operand& newest) {
    ptx::pin(reinterpret_cast<Operand(&)[1]>(newest));
    ptx::pin(sum);
    ptx::wgmma_fence();
  }

  DEVICE static void end(Accumulator (&sum)[1]) {
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(sum);
  }
};

}  // namespace gdn::sm90
