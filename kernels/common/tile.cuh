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
  // To reach term 16j of an operand, whose terms are the columns unless it lies transposed.
  static constexpr int term_step(bool transposed, int j) {
    return transposed ? row_step(j) : column_step(j);
  }

 private:
  static constexpr int kBlockRow = 16 * 8;  // pieces in 16 rows

  DEVICE Piece* transposed_row(int i, int j) {
    return &piece(lane() / 16 * 8 + lane() % 8, 2 * j + lane() / 8 % 2) + kBlockRow * i;
  }
};

// A tile of one of two wide matrices whose tiles alternate. As an operand whose columns are the
// terms, the first one then has the second's rows below its own.
struct InterleavedTile : Tile {
  DEVICE u64 descriptor() const { return Tile::descriptor() + (u64(sizeof(Tile) / 16) << 16); }
  static constexpr int column_step(int j) { return Tile::column_step(j + j / 4 * 4); }
};

// A warp's 16 rows, from row 16i on, of tiles that lie side by side. Its one offset is pinned, lest
// the address of every block be worked out ahead of the kernel's loops.
class BlockRow {
  char* const tiles;
  int offset;

  DEVICE void* row(int j) const { return tiles + j / 4 * sizeof(Tile) + u32(offset ^ j % 4 * 32); }

 public:
  DEVICE BlockRow(Tile* tiles, int i)
      : tiles((char*)tiles),
        offset(128 * (16 * i + lane() % 16) + 16 * (lane() / 16 ^ lane() % 8)) {
    ptx::pin(offset);
  }

  DEVICE Operand load(int j) const { return ptx::load_matrices(row(j)); }
  DEVICE void store(int j, const Operand& block) const { ptx::store_matrices(row(j), block); }
};

// A matrix of 16-bit elements as squares of 8 x 8, which wgmma reads without a swizzle. A square is
// what a warp holds in one register, so it can go straight to device memory.
template <int kRows, int kColumns>
struct alignas(128) Squares {
  u32 stored[kRows / 8][kColumns / 8][32];

  // The warp's block at rows 16i and columns 16j, in device memory.
  DEVICE void store(int i, int j, const Operand& block) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      stored[2 * i + n % 2][2 * j + n / 2][lane()] = block.pair[n];
    }
  }

  // As a right operand whose rows are the terms: bytes to the next columns, and to the next rows.
  DEVICE u64 descriptor() const {
    constexpr u64 kLayout = u64(sizeof(stored[0][0]) / 16) << 32 | u64(sizeof(stored[0]) / 16)
                                                                       << 16;
    return kLayout | (ptx::shared_address(this) & 0x3ffff) / 16;
  }

  static constexpr int row_step(int i) { return 2 * i * sizeof(stored[0]) / 16; }
};

// Gives the descriptor of each step of a product. The steps change only its lower half, which is
// pinned: else each step's 64 bits are worked out ahead of the kernel's loops, and fill the
// registers.
class Steps {
  int low;
  const u64 high;

 public:
  DEVICE explicit Steps(u64 descriptor) : low(descriptor), high(descriptor >> 32 << 32) {
    ptx::pin(low);
  }
  DEVICE u64 operator+(int step) const { return high | u32(low + step); }
};

// Each of these starts one group of products; ptx::wgmma_wait and ptx::pin end it.

// sum = left * right^T, over 128 terms. It waits after every kBurst steps but the last, which lets
// another warpgroup's products catch up.
template <class Element, int kBurst = 8, int kColumns, class Matrix>
DEVICE void start_shared_product_nt(Accumulator (&sum)[kColumns], const Matrix* left,
                                    const Matrix* right) {
  const Steps a(left->descriptor()), b(right->descriptor());
  ptx::wgmma_fence();
  ptx::wgmma_nt<Element, false>(sum, a + 0, b + 0);
#pragma unroll
  for (int j = 1; j < 8; ++j) {
    if (j % kBurst == 0) ptx::wgmma_commit(), ptx::wgmma_wait<0>(), ptx::wgmma_fence();
    ptx::wgmma_nt<Element, true>(sum, a + Matrix::column_step(j), b + Matrix::column_step(j));
  }
  ptx::wgmma_commit();
}

// sum += left * right^T, over 16 kBlocks terms. The sum may still be under way.
template <class Element, bool kAdd = true, int kBlocks, class Matrix>
DEVICE void continue_product_nt(Accumulator (&sum)[4], const Operand (&left)[kBlocks],
                                const Matrix* right) {
  const Steps b(right->descriptor());
  ptx::wgmma_fence();
  ptx::wgmma<Element, kAdd, false>(sum, left[0], b + 0);
#pragma unroll
  for (int j = 1; j < kBlocks; ++j) {
    ptx::wgmma<Element, true, false>(sum, left[j], b + Matrix::column_step(j));
  }
  ptx::wgmma_commit();
}

// sum (+)= left * right^T, where the sum is complete.
template <class Element, bool kAdd = false, int kBlocks, class Matrix>
DEVICE void start_product_nt(Accumulator (&sum)[4], const Operand (&left)[kBlocks],
                             const Matrix* right) {
  ptx::pin(sum);
  continue_product_nt<Element, kAdd>(sum, left, right);
}

// sum += left * right, over the rows of `right` from 16 `first` on. The sum may still be under way.
template <class Element, bool kAdd = true, int kColumns, int kBlocks, class Matrix>
DEVICE void continue_product_nn(Accumulator (&sum)[kColumns], const Operand (&left)[kBlocks],
                                const Matrix* right, int first = 0) {
  const Steps b(right->descriptor());
  ptx::wgmma_fence();
  ptx::wgmma<Element, kAdd, true>(sum, left[0], b + Matrix::row_step(first));
#pragma unroll
  for (int i = 1; i < kBlocks; ++i) {
    ptx::wgmma<Element, true, true>(sum, left[i], b + Matrix::row_step(first + i));
  }
  ptx::wgmma_commit();
}

// sum (+)= left * right, where the sum is complete.
template <class Element, bool kAdd = true, int kColumns, int kBlocks, class Matrix>
DEVICE void start_product_nn(Accumulator (&sum)[kColumns], const Operand (&left)[kBlocks],
                             const Matrix* right) {
  ptx::pin(sum);
  continue_product_nn<Element, kAdd>(sum, left, right);
}

}  // namespace common
