// 64 x 64 tiles of 16-bit elements in shared memory, and wgmma products over them (9.0).
#pragma once

#include "common/fragment.cuh"
#include "ptx/matrix.cuh"
#include "ptx/wgmma.cuh"

namespace common {

// The 128-byte swizzle of TMA and wgmma: piece p of row r lies at p ^ (r % 8), which spreads a
// column over all banks. Wider matrices are arrays of tiles, 64 columns each.
struct alignas(1024) Tile {
  using Piece = Vector<u32, 4>;
  Piece stored[64][8];

  DEVICE Piece& piece(int row, int p) { return stored[row][p ^ row % 8]; }

  // The warp's block at rows 16i and columns 16j.
  DEVICE void store(int i, int j, const Operand& block) {
    ptx::store_matrices(&piece(lane() % 16, 2 * j + lane() / 16) + kBlockRow * i, block);
  }

  // The same place, while the registers hold the block's transpose.
  DEVICE Operand load_transposed(int i, int j) {
    return ptx::load_matrices_transposed(transposed_row(i, j));
  }

  DEVICE void store_transposed(int i, int j, const Operand& block) {
    ptx::store_matrices_transposed(transposed_row(i, j), block);
  }

  // Fields from the top: swizzle mode, bytes between groups of eight rows, bytes between groups
  // of 64 columns, address. The last three count in 16 bytes.
  DEVICE u64 descriptor() const {
    constexpr u64 kLayout = 1ull << 62 | u64(1024 / 16) << 32 | u64(sizeof(stored) / 16) << 16;
    return kLayout | (ptx::shared_address(this) & 0x3ffff) / 16;
  }

  // What to add to a descriptor to reach column 16j, or row 16i.
  static constexpr int column_step(int j) { return j / 4 * (64 * 8) + j % 4 * 2; }
  static constexpr int row_step(int i) { return kBlockRow * i; }
  // To reach term 16j of an operand, whose terms are the columns unless it lies turned.
  static constexpr int term_step(bool turned, int j) {
    return turned ? row_step(j) : column_step(j);
  }

 private:
  static constexpr int kBlockRow = 16 * 8;  // pieces in 16 rows

  DEVICE Piece* transposed_row(int i, int j) {
    return &piece(lane() / 16 * 8 + lane() % 8, 2 * j + lane() / 8 % 2) + kBlockRow * i;
  }
};

// Each of these starts one group of products; ptx::wgmma_wait and ptx::pin end it.

// sum = left * right^T, over 128 terms.
template <class Element>
DEVICE void start_product_nt(Accumulator (&sum)[4], const Tile (&left)[2], const Tile (&right)[2]) {
  const u64 a = left->descriptor(), b = right->descriptor();
  ptx::wgmma_fence();
  ptx::wgmma_nt<Element, false>(sum, a, b);
#pragma unroll
  for (int j = 1; j < 8; ++j) {
    ptx::wgmma_nt<Element, true>(sum, a + Tile::column_step(j), b + Tile::column_step(j));
  }
  ptx::wgmma_commit();
}

// sum (+)= left * right^T, over 16 kBlocks terms.
template <class Element, bool kAdd = false, int kBlocks>
DEVICE void start_product_nt(Accumulator (&sum)[4], const Operand (&left)[kBlocks],
                             const Tile* right) {
  const u64 b = right->descriptor();
  ptx::pin(sum);
  ptx::wgmma_fence();
  ptx::wgmma<Element, kAdd, false>(sum, left[0], b);
#pragma unroll
  for (int j = 1; j < kBlocks; ++j) {
    ptx::wgmma<Element, true, false>(sum, left[j], b + Tile::column_step(j));
  }
  ptx::wgmma_commit();
}

// sum += left * right, over 64 terms.
template <class Element>
DEVICE void start_product_nn(Accumulator (&sum)[8], const Operand (&left)[4],
                             const Tile (&right)[2]) {
  const u64 b = right->descriptor();
  ptx::pin(sum);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i) ptx::wgmma<Element, true, true>(sum, left[i], b + Tile::row_step(i));
  ptx::wgmma_commit();
}

}  // namespace common
