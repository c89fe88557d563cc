// 64 x 64 tiles of 16-bit elements in shared memory, and wgmma products over them (9.0).
#pragma once

#include "common/fragment.cuh"
#include "ptx/matrix.cuh"
#include "ptx/wgmma.cuh"

namespace common {

// A tile has the 128-byte swizzle of TMA and wgmma: 16-byte vector p of row r is stored at p ^ (r %
// 8), which spreads a column over all banks. Wider matrices are arrays of tiles, 64 columns each.
struct alignas(1024) Tile {
  using Vector = common::Vector<u32, 4>;
  Vector stored[64][8];

  DEVICE Vector& vector(int row, int p) { return stored[row][p ^ row % 8]; }

  // Stores the warp's 16 x 16 block at row 16i and column 16j.
  DEVICE void store(int i, int j, const Operand& block) {
    ptx::store_matrices(&vector(lane() % 16, 2 * j + lane() / 16) + kBlockRow * i, block);
  }

  // These two address the same block, but the registers hold its transpose.
  DEVICE Operand load_transposed(int i, int j) {
    return ptx::load_matrices_transposed(transposed_row(i, j));
  }

  DEVICE void store_transposed(int i, int j, const Operand& block) {
    ptx::store_matrices_transposed(transposed_row(i, j), block);
  }

  // The wgmma matrix descriptor. Its fields, from the top, are the swizzle mode, the offset between
  // groups of eight rows, the offset between groups of 64 columns, and the address. The last three
  // are in units of 16 bytes.
  DEVICE u64 descriptor() const {
    constexpr u64 kLayout = 1ull << 62 | u64(1024 / 16) << 32 | u64(sizeof(stored) / 16) << 16;
    return kLayout | (ptx::shared_address(this) & 0x3ffff) / 16;
  }

  // What to add to a descriptor to reach column 16j, or row 16i.
  static constexpr int column_step(int j) { return j / 4 * (64 * 8) + j % 4 * 2; }
  static constexpr int row_step(int i) { return kBlockRow * i; }
  // The same for index 16j of the reduction axis, which runs along the columns unless the operand
  // is stored transposed.
  static constexpr int term_step(bool transposed, int j) {
    return transposed ? row_step(j) : column_step(j);
  }

 private:
  static constexpr int kBlockRow = 16 * 8;  // 16-byte vectors in 16 rows

  DEVICE Vector* transposed_row(int i, int j) {
    return &vector(lane() / 16 * 8 + lane() % 8, 2 * j + lane() / 8 % 2) + kBlockRow * i;
  }
};

// A tile of one of two wide matrices whose tiles alternate in memory. A product that reduces over
// the columns can then read both as one operand, with the second matrix's rows below the first's.
struct InterleavedTile : Tile {
  DEVICE u64 descriptor() const { return Tile::descriptor() + (u64(sizeof(Tile) / 16) << 16); }
  static constexpr int column_step(int j) { return Tile::column_step(j + j / 4 * 4); }
};

// A warp's access to rows 16i to 16i + 15 of tiles that lie side by side. All addresses derive from
// one pinned offset; otherwise the compiler would hoist every block's address out of the loops.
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

// The descriptor of an operand in 8 x 8 squares, the core matrices that wgmma reads without a
// swizzle. The next square along the reduction axis lies `term_bytes` on, and the next one along
// the other axis `result_bytes`.
DEVICE u64 squares_descriptor(const void* first, u64 result_bytes, u64 term_bytes) {
  return result_bytes / 16 << 32 | term_bytes / 16 << 16 |
         (ptx::shared_address(first) & 0x3ffff) / 16;
}

// A matrix of 16-bit elements stored as such squares. A warp holds a square in one register, so it
// can store it straight to device memory.
template <int kRows, int kColumns>
struct alignas(128) Squares {
  u32 stored[kRows / 8][kColumns / 8][32];

  // Stores the warp's block at row 16i and column 16j of a matrix in device memory.
  DEVICE void store(int i, int j, const Operand& block) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      stored[2 * i + n % 2][2 * j + n / 2][lane()] = block.pair[n];
    }
  }

  // For a right operand that is reduced over its rows.
  DEVICE u64 descriptor() const {
    return squares_descriptor(this, sizeof(stored[0][0]), sizeof(stored[0]));
  }

  static constexpr int row_step(int i) { return 2 * i * sizeof(stored[0]) / 16; }
};

// Gives the descriptor for each step of a product along its reduction axis. Only the low 32 bits
// change, and they are pinned; otherwise the compiler would hoist every step's 64-bit descriptor
// out of the loops and fill the registers with them.
class Steps {
  int low;
  const u64 high;

 public:
  DEVICE explicit Steps(u64 descriptor) : low(descriptor), high(descriptor >> 32 << 32) {
    ptx::pin(low);
  }
  DEVICE u64 operator+(int step) const { return high | u32(low + step); }
};

// Sets element e of block j to value(j, e), rounded to Element.
template <class Element, int kCount, class Value>
DEVICE void round_blocks(Operand (&blocks)[kCount], Value value) {
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    blocks[j] = round_block<Element>(make_block([&](int e) { return value(j, e); }));
  }
  ptx::pin(blocks);
}

// Waits until at most kPending wgmma groups are in flight. `sums` must belong to an older group.
template <int kPending, class Sums>
DEVICE void finish(Sums& sums) {
  ptx::wgmma_wait<kPending>();
  ptx::pin(sums);
}

// The functions below issue a product and commit it, but do not wait for the result. Before reading
// the sum, call `finish`.

// sum = left * right^T, over 128 columns, with both operands in shared memory. It drains its wgmmas
// between bursts of kBurst steps, which lets another warpgroup's products catch up.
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

// sum (+)= left * right^T, over 16 kBlocks columns. Earlier products into `sum` may be in flight.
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

// The same, when no earlier product into `sum` is in flight.
template <class Element, bool kAdd = false, int kBlocks, class Matrix>
DEVICE void start_product_nt(Accumulator (&sum)[4], const Operand (&left)[kBlocks],
                             const Matrix* right) {
  ptx::pin(sum);
  continue_product_nt<Element, kAdd>(sum, left, right);
}

// sum (+)= left * right, over the rows of `right` from 16 * first on. Earlier products into `sum`
// may be in flight.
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

// The same from row 0, when no earlier product into `sum` is in flight.
template <class Element, bool kAdd = true, int kColumns, int kBlocks, class Matrix>
DEVICE void start_product_nn(Accumulator (&sum)[kColumns], const Operand (&left)[kBlocks],
                             const Matrix* right) {
  ptx::pin(sum);
  continue_product_nn<Element, kAdd>(sum, left, right);
}

}  // namespace common
