// T = (I - N)^-1 for a strictly lower triangular 64 x 64 matrix N, in 16 x 16 blocks of Half.
// Warp w of four holds block row w of N and gets block row w of T.
//
// Every intermediate is the exact inverse of a part of I - N, so none outgrows the result. The
// power series I + N + N^2 + ... is shorter, but its terms reach 1e18 on a repeated key.
#pragma once

#include "gdn/chunk.cuh"

namespace gdn::hopper {

// What the warps exchange: N's blocks below the diagonal, and T's blocks on it.
struct TriangleBlocks {
  common::Vector<u32, 4> rows[10][32];

  DEVICE void store(int i, int j, const Accumulator& block) {
    ptx::store_matrices(row(i, j), round_block<Half>(block));
  }

  DEVICE Operand load_as_right(int i, int j) { return ptx::load_matrices_transposed(row(i, j)); }

 private:
  DEVICE void* row(int i, int j) { return &rows[i * (i + 1) / 2 + j][common::lane()]; }
};

// Solves T (I - N) = I for one block row, from the diagonal leftwards:
//     T[w][j] = (sum_{m > j} T[w][m] N[m][j]) T[j][j]
// That way a warp needs no other warp's row. Blocks right of the diagonal come out as zero.
DEVICE void solve_block_row(Accumulator (&row)[4], const Accumulator& diagonal,
                            TriangleBlocks& triangle, int warp) {
  Operand rounded[4];
#pragma unroll
  for (int j = 3; j >= 0; --j) {
    Accumulator block = {};
    if (j < 3) {
#pragma unroll
      for (int m = 3; m > j; --m)
        block = ptx::mma<Half>(rounded[m], triangle.load_as_right(m, j), block);
      block = ptx::mma<Half>(round_block<Half>(block), triangle.load_as_right(j, j));
    }
    row[j] = make_block([&](int e) { return j == warp ? diagonal.value[e] : block.value[e]; });
    rounded[j] = round_block<Half>(row[j]);
  }
}

}  // namespace gdn::hopper
