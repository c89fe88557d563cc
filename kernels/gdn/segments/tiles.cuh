// How 16 x 16 blocks are kept in memory: as tiles in fragment order, which only kernels read, and
// as the rows of the caller's arrays.
#pragma once

#include "common/scaled_block.cuh"

namespace gdn::segments {

using common::Accumulator;
using common::ceil_div;
using common::fragment_column;
using common::fragment_row;
using common::lane;
using common::make_block;
using common::product;
using common::View;

// A block in memory. `load` works on any memory; `fetch` and `fetch_transposed` may use ldmatrix,
// and so need shared memory.
template <class Block>
struct Stored;

template <>
struct alignas(16) Stored<common::FloatBlock> {
  using Block = common::FloatBlock;
  float values[8][32];

  DEVICE void store(const Block& block) {
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e][lane()] = block.floats.value[e];
  }

  DEVICE Block load() const {
    return {make_block([&](int e) { return values[e][lane()]; })};
  }

  DEVICE Block fetch() const { return load(); }
  DEVICE Block fetch_right() const { return load(); }

  DEVICE Block fetch_transposed() const {
    return {make_block([&](int e) {
      const int row = fragment_column(e), column = fragment_row(e);
      return values[column % 2 + row / 8 * 2 + column / 8 * 4][row % 8 * 4 + column % 8 / 2];
    })};
  }
};

#if DRAGONRT_ARCH >= 80
// Each 8 x 8 matrix is 128 contiguous bytes, so neither ldmatrix nor a plain access needs padding.
template <int kLimbs, class Element>
struct alignas(16) Stored<common::Block<kLimbs, Element>> {
  using Block = common::Block<kLimbs, Element>;
  u32 pairs[kLimbs][4 * 32];

  DEVICE void store(const Block& block) {
#pragma unroll
    for (int i = 0; i < 4 * kLimbs; ++i) {
      pairs[i / 4][i % 4 * 32 + lane()] = block.limb[i / 4].pair[i % 4];
    }
  }

  DEVICE Block load() const {
    return by_limb([](const u32* limb) {
      const u32* own = limb + lane();
      return ptx::Operand{own[0], own[32], own[64], own[96]};
    });
  }

  DEVICE Block fetch() const {
    return by_limb([](const u32* limb) { return ptx::load_matrices(limb + 4 * lane()); });
  }

  // The same values, loaded straight into the register order of a right operand.
  DEVICE Block fetch_right() const {
    const int row = lane() % 8 + lane() / 16 * 8 + lane() / 8 % 2 * 16;
    return by_limb(
        [&](const u32* limb) { return common::swap_corners(ptx::load_matrices(limb + 4 * row)); });
  }

  DEVICE Block fetch_transposed() const {
    return by_limb([](const u32* limb) {
      return common::swap_corners(ptx::load_matrices_transposed(limb + 4 * lane()));
    });
  }

 private:
  template <class Load>
  DEVICE Block by_limb(Load load_limb) const {
    Block block;
#pragma unroll
    for (int p = 0; p < kLimbs; ++p) block.limb[p] = load_limb(pairs[p]);
    return block;
  }
};

// The scale is repeated to fill a sector of 32 bytes, so that no sector is written in part.
template <>
struct Stored<common::ScaledBlock> {
  using Block = common::ScaledBlock;
  Stored<Block::Halves> halves;
  float scale[8];

  DEVICE void store(const Block& block) {
    halves.store(block.halves);
    scale[lane() % 8] = block.scale;
  }

  // Unlike the Halves, the scale passes between lanes, so a barrier must follow its store.
  DEVICE Block load() const { return {halves.load(), scale[0]}; }
  DEVICE Block fetch() const { return {halves.fetch(), scale[0]}; }
  DEVICE Block fetch_transposed() const { return {halves.fetch_transposed(), scale[0]}; }
};
#endif

template <class Config>
using Tile = Stored<typename Config::Block>;
template <class Config>
using RowTile = Stored<typename Config::RowBlock>;

template <class Config>
constexpr bool kScaled = kSame<typename Config::Block, common::ScaledBlock>;

// The channel at a block's column `index`. Channels are permuted within a block so that each lane
// holds four consecutive ones and can move them as a quad.
DEVICE int channel_at(int index) { return index % 8 / 2 * 4 + index % 2 + index / 8 * 2; }

// A block as it is loaded from rows: a quad of each of the lane's two.
template <class Element>
struct RowQuads {
  common::Packed<Element, 4> quads[2];

  DEVICE Accumulator widened() const {
    return make_block([&](int e) { return quads[common::row_slot(e)][common::column_slot(e)]; });
  }
};

// For decltype only.
template <class Value>
Value value_of(const Value*);

// Sixteen rows of kSize channels, of which the first `count` exist. They are dense and aligned,
// except that rows which are only stored may have any strides if kVectorized is off.
template <class Element, int kSize, bool kVectorized = kSize % 4 == 0>
struct Rows {
  View<Element, 2> rows;
  int count;

  using Value = decltype(value_of(rows.data));

  // Starts to load the 16 channels from 16 * block on, with zeros for missing rows and channels.
  DEVICE RowQuads<Value> fetch(int block) const {
    using Quad = common::Packed<Value, 4>;
    Quad quads[2] = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int t = fragment_row(2 * r);
      const View<const Element, 1> row = {rows[t].data, {sizeof(Element)}};
      if (t < count) quads[r] = Quad::template load<kVectorized>(row, first_channel(block), kSize);
    }
    return {quads[0], quads[1]};
  }

  DEVICE Accumulator load(int block) const { return fetch(block).widened(); }

  DEVICE void store(int block, const Accumulator& x) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int t = fragment_row(2 * r), first = first_channel(block);
      const float* row = x.value + 2 * r;
      if (t < count && (kSize % 16 == 0 || first < kSize)) {
        common::store_rounded(common::quads_of<kVectorized>(rows[t]), first, kSize,
                              {row[0], row[1], row[4], row[5]});
      }
    }
  }

 private:
  DEVICE static int first_channel(int block) { return 16 * block + lane() % 4 * 4; }
};

// A lane's two entries of a vector that runs along a block's rows.
struct RowValues {
  float slot[2];

  DEVICE static RowValues load(const float* vector) {
    return {vector[fragment_row(0)], vector[fragment_row(2)]};
  }

  DEVICE void store(float* vector) const {
    if (lane() % 4 < 2) vector[lane() / 4 + lane() % 2 * 8] = lane() % 2 ? slot[1] : slot[0];
  }

  DEVICE float operator()(int element) const { return slot[common::row_slot(element)]; }
};

DEVICE Accumulator scale_rows(const Accumulator& block, const RowValues& factor) {
  return make_block([&](int e) { return block.value[e] * factor(e); });
}

DEVICE RowValues row_sums(const Accumulator& block) {
  const float* x = block.value;
  return {common::sum_lanes<4>(x[0] + x[1] + x[4] + x[5]),
          common::sum_lanes<4>(x[2] + x[3] + x[6] + x[7])};
}

// True in the eight lanes that hold diagonal elements. diagonal() is valid only in those.
DEVICE bool holds_diagonal() { return lane() % 4 == lane() / 8; }

DEVICE RowValues diagonal(const Accumulator& block) {
  const float* x = block.value;
  return {lane() / 4 % 2 ? x[1] : x[0], lane() / 4 % 2 ? x[7] : x[6]};
}

DEVICE Accumulator times(const Accumulator& a, const Accumulator& b) {
  return make_block([&](int e) { return a.value[e] * b.value[e]; });
}

DEVICE Accumulator plus(const Accumulator& a, const Accumulator& b) {
  return make_block([&](int e) { return a.value[e] + b.value[e]; });
}

}  // namespace gdn::segments
