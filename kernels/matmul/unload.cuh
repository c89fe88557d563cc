// Rearranges a warp's tensor-core sums through shared memory, so that the stores to c coalesce.
//
// One store straight from the accumulators would touch eight rows and write only 16 or 32 bytes to
// each. After the exchange a lane holds quads, and eight lanes write 32 neighbouring columns.
#pragma once

#include "common/fragment.cuh"
#include "matmul/product.cuh"

namespace matmul {

template <class Sum>
struct alignas(16) Unloader {
  Sum buffer[16][32];

  // The scales of the lane's four rows among the 16 from `row` on.
  template <class Store>
  DEVICE static common::Quad row_scales(const Store& store, int row) {
    common::Quad scales;
#pragma unroll
    for (int i = 0; i < 4; ++i) scales.at[i] = row_scale(store, row + lane_row() + 4 * i);
    return scales;
  }

  // Stores `blocks`, which are 16 x 16 and lie side by side from (row, column) of the tile.
  template <int kBlocks, class Writer>
  DEVICE void unload(const ptx::Sums<Sum> (&blocks)[kBlocks], int row, int column,
                     const Writer& writer) {
    unload(blocks, row, column, writer, row_scales(writer.store, row));
  }

  // The same, for a caller that has loaded the `row_scales` earlier.
  template <int kBlocks, class Writer>
  DEVICE void unload(const ptx::Sums<Sum> (&blocks)[kBlocks], int row, int column,
                     const Writer& writer, const common::Quad& scales) {
    const int first = lane_column(), top = lane_row();
#pragma unroll
    for (int j = 0; j < kBlocks; j += 2) {
      exchange(blocks + j);
      const int n = column + 16 * j + first;
      if (writer.vectorized) {
        const common::Vector<Sum, 4> quads[4] = {quad(top), quad(top + 4), quad(top + 8),
                                                 quad(top + 12)};
        writer.write_four(row + top, n, quads, scales);
      } else {
#pragma unroll 1
        for (int r = top; r < 16; r += 4) writer.write(row + r, n, quad(r));
      }
      __syncwarp();
    }
  }

  // The same for a fused epilogue.
  template <int kBlocks, class Element, class Epilogue>
  DEVICE void unload(const ptx::Sums<Sum> (&blocks)[kBlocks], int row, int column,
                     const FusedWriter<Element, Epilogue>& writer) {
#pragma unroll
    for (int j = 0; j < kBlocks; j += 2) {
      const int top = row + lane_row(), n = column + 16 * j + lane_column();
      decltype(writer.template read<1>(0, 0)) old[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) old[i] = writer.template read<1>(top + 4 * i, n);
      exchange(blocks + j);
#pragma unroll
      for (int i = 0; i < 4; ++i) writer.write(top + 4 * i, n, quad(lane_row() + 4 * i), old[i]);
      __syncwarp();
    }
  }

 private:
  // After an exchange, the lane has its quad of every fourth row from this one on.
  DEVICE static int lane_row() { return common::lane() / 8; }
  DEVICE static int lane_column() { return common::lane() % 8 * 4; }
  DEVICE common::Vector<Sum, 4> quad(int row) {
    return (const common::Vector<Sum, 4>&)at(row, lane_column());
  }

  // Takes two blocks.
  DEVICE void exchange(const ptx::Sums<Sum>* blocks) {
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      const Sum* pair = &blocks[i / 8].value[i % 8];
      Sum& target = at(common::fragment_row(i % 8), i / 8 * 16 + common::fragment_column(i % 8));
      reinterpret_cast<common::Vector<Sum, 2>&>(target) = {pair[0], pair[1]};
    }
    __syncwarp();
  }

  // Swizzled, to keep the stores of four rows in different banks.
  DEVICE Sum& at(int row, int column) { return buffer[row][column ^ row % 4 * 8]; }
};

}  // namespace matmul
