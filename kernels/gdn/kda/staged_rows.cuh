// Sixteen rows that one warp copies whole into shared memory, and then reads 16 channels at a time.
// Straight from device memory it would ask for 32 bytes of each row at a time, which is slow.
#pragma once

#include "gdn/segments/segment.cuh"

namespace gdn::kda {

using namespace segments;

template <class Element, int kBlocks>
class StagedRows {
  using Quad = common::Packed<Element, 4>;

  // The last row is padding, which spreads a row's blocks over the banks.
  alignas(16) Quad blocks[kBlocks][16 + 1][4];

 public:
  template <int kSize>
  DEVICE void start(const Rows<const Element, kSize>& source) {
    constexpr int kEach = 16 / sizeof(Element), kVectors = 16 * kBlocks / kEach;
    constexpr int kAcross = kVectors > 16 ? 32 : kVectors > 8 ? 16 : 8, kDown = 32 / kAcross;
    const int row = lane() / kAcross, first = lane() % kAcross * kEach;
    const Element* next = source.rows[row].data + first;
#pragma unroll
    for (int top = 0; top < 16; top += kDown) {
#pragma unroll
      for (int left = 0; left < 16 * kBlocks; left += kAcross * kEach) {
        const int channel = left + first;
        if (channel >= 16 * kBlocks) continue;
        ptx::start_copy(&blocks[channel / 16][top + row][channel % 16 / 4], next + left,
                        top + row < source.count && channel < kSize);
      }
      ptx::walk(next, kDown * source.rows.stride[0]);
    }
  }

  // As Rows::load.
  DEVICE Accumulator load(int block) const {
    const int row = lane() / 4, quad = lane() % 4;
    return RowQuads<Element>{blocks[block][row][quad], blocks[block][row + 8][quad]}.widened();
  }
};

}  // namespace gdn::kda
