// A warp's 16 rows of a tile of tiled_wgmma.cuh, under a fused epilogue (fused.cuh).
//
// It starts to read the old values when it is made, which is before the product. As in unload.cuh,
// the sums then pass through shared memory, but 8 rows by 64 columns at a time. A lane so gets two
// neighbouring quads, and eight lanes move a whole cache line of 16-bit elements.
#pragma once

#include "matmul/unload.cuh"
#include "ptx/schedule.cuh"
#include "ptx/wgmma.cuh"

namespace matmul {

template <int kBlocks, class Writer>
class FusedRows {
  const Writer& writer;
  // The lane has every fourth row from `top` on, and eight of every 64 columns.
  const int top, left = lane() % 8 * 8;
  typename Writer::template Old<2> old[kBlocks / 4][4];
  using Column = decltype(writer.column(0));

  DEVICE Column column(const Column (&held)[2], int n, int quad) const {
    if constexpr (sizeof(Column) == sizeof(int)) {
      return writer.column(n + 4 * quad);  // which loads nothing
    } else {
      Column x = held[quad];
#pragma unroll
      for (auto& part : x.at) part = __shfl_sync(common::kAllLanes, part, n / 8);
      return x;
    }
  }

 public:
  DEVICE FusedRows(const Writer& writer, int first_row)
      : writer(writer), top(first_row + lane() / 8) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      old[i / 4][i % 4] = writer.template read<2>(top + i % 4 * 4, left + i / 4 * 64);
  }

  DEVICE void write(const ptx::Accumulator (&blocks)[kBlocks], Unloader<float>& shared) const {
    // The rows' addresses are computed anew, since the product leaves no registers to keep them in.
    int top = this->top;
    ptx::pin(top);
    ptx::stop_reordering();  // or the old values are widened while the sums still fill the
                             // registers
    // Swizzled, so that neither the pairs of four rows nor the quads of one meet in a bank.
    const auto at = [&](int row, int column) -> float& {
      return shared.buffer[2 * row + column / 32][column % 32 ^ row % 4 * 8 ^ column / 32 * 4];
    };
    const decltype(writer.row(0)) rows[4] = {writer.row(top), writer.row(top + 4),
                                             writer.row(top + 8), writer.row(top + 12)};
    // A load would wait behind the stores, so all come first. Each lane loads for eight columns.
    const Column held[2] = {writer.column(8 * lane()), writer.column(8 * lane() + 4)};
#pragma unroll
    for (int j = 0; j < kBlocks; j += 4) {
      const int n = left + 16 * j;
      const Column columns[2] = {column(held, n, 0), column(held, n, 1)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* pair = &blocks[j + i / 2].value[i % 2 * 4 + 2 * half];
          (common::Vector<float, 2>&)at(lane() / 4, 8 * i + lane() % 4 * 2) = {pair[0], pair[1]};
        }
        __syncwarp();
        common::Quad sums[2][2];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[i / 2][i % 2] = (const common::Quad&)at(lane() / 8 + i / 2 * 4, left + i % 2 * 4);
        __syncwarp();
#pragma unroll
        for (int i = 2 * half; i < 2 * half + 2; ++i)
          writer.write(top + 4 * i, n, sums[i % 2], old[j / 4][i], rows[i], columns);
      }
    }
  }
};

}  // namespace matmul
