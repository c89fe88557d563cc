// The role in which a warp has 32 columns of a slab's state, as 2 x 2 blocks. See sweep.cuh.
//
// The order of the columns is free, so a lane takes eight neighbours, four for each block. It then
// loads its share of v or G straight from device memory, and stores its share of a result there.
#pragma once

#include "rwkv8/sweep.cuh"

namespace rwkv8 {

using common::column_slot;
using common::make_block;
using common::row_slot;

template <class Job>
DEVICE int first_column(const Job& job) {
  return 32 * job.warp + 8 * (lane() % 4);
}

// Through a shuffle, or addresses made from it would be worked out early and fill the registers.
template <class Job>
DEVICE int first_column_anew(const Job& job) {
  return __shfl_sync(common::kAllLanes, first_column(job), lane());
}

// A chunk's rows of v or G in the warp's columns, or their transpose.
template <class Block>
struct Rows {
  Block block[2];

  DEVICE Rows turned() const { return {block[0].turned(), block[1].turned()}; }
};

// left * right^T, over the warp's columns.
template <class Left, class Right>
DEVICE Accumulator product(const Rows<Left>& left, const Rows<Right>& right) {
  return product(left.block[1], right.block[1], product(left.block[0], right.block[0]));
}

// Adds c^T S over 16 channels for each step, where c has been decayed from the chunk's start.
template <class Block>
DEVICE void read_rows(Accumulator (&sums)[2], const Block& turned_c, const Rows<Block>& state) {
#pragma unroll
  for (int b = 0; b < 2; ++b) sums[b] = product(turned_c, state.block[b].turned(), sums[b]);
}

// Hands out chunk after chunk of those, having loaded each during the one before.
template <class Config, class Job>
class RowReader {
  using Element = const typename Config::Element;
  using Piece = common::Packed<typename Config::Element, 8>;

  const Job& job;
  const View<Element, 4>& array;
  Element* row;
  Piece pieces[2];

 public:
  DEVICE RowReader(const Job& job, const View<Element, 4>& array)
      : job(job), array(array), row(job.own(array)[job.token(0, lane() / 4)].data) {
    fetch(0);
  }

  DEVICE auto take(int chunk) {
    using Block = decltype(common::block_of<Config::kPlanes>(pieces, 0));
    const Rows<Block> rows = {common::block_of<Config::kPlanes>(pieces, 0),
                              common::block_of<Config::kPlanes>(pieces, 4)};
    fetch(chunk + 1);
    return rows;
  }

 private:
  DEVICE void fetch(int chunk) {
    const int first = Config::kWhole ? first_column(job) : first_column_anew(job);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      pieces[r] = {};
      if (job.is_token(chunk, lane() / 4 + 8 * r)) {
        pieces[r] = Piece::template load<Config::kWhole>({row, {array.stride[3]}}, first,
                                                         job.sweep.columns);
      }
      ptx::walk(row, 8 * Job::kDirection * array.stride[2]);
    }
  }
};

// A value for each of the slab's channels, in shared memory.
struct ChannelValues {
  float at[kSlab];

  DEVICE float of_row(int block, int element) const {
    return at[16 * block + common::fragment_row(element)];
  }
};

template <class Config>
struct Patch {
  using Block = common::Block<Config::kPlanes>;
  using Operands = common::SharedBlocks<Config::kPlanes>;
  Accumulator at[2][2] = {};  // [channels, columns]

  template <class Job>
  DEVICE Patch(const Job& job, int slab, View<const float, 4> state) {
    each_quad(job, slab, state, [&](auto row, int first, Accumulator& block, int r) {
      const common::Quad quad = common::load_quad(row, first, job.sweep.columns);
#pragma unroll
      for (int k = 0; k < 4; ++k) block.value[element(r, k)] = quad.at[k];
    });
  }

  template <class Job>
  DEVICE void store(const Job& job, int slab, View<float, 4> state) {
    each_quad(job, slab, state, [&](auto row, int first, const Accumulator& block, int r) {
      common::store_quad(row, first, job.sweep.columns, quad_of(block, r));
    });
  }

  // S = decay S + k^T x, where `k` has been decayed to the chunk's end.
  template <class Input>
  DEVICE void advance(const ChannelValues& decay, const Operands& k, const Rows<Input>& turned_x) {
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      const Block keys = k.load(a);
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        // Added here, since tensor cores would truncate the state a little with every chunk.
        const Accumulator added = product(keys, turned_x.block[b]);
        at[a][b] = make_block(
            [&](int e) { return fmaf(at[a][b].value[e], decay.of_row(a, e), added.value[e]); });
      }
    }
  }

  DEVICE Rows<Block> operand(int a) const { return {Block::of(at[a][0]), Block::of(at[a][1])}; }

  DEVICE static common::Quad quad_of(const Accumulator& block, int r) {
    const float* x = block.value;
    return {x[element(r, 0)], x[element(r, 1)], x[element(r, 2)], x[element(r, 3)]};
  }

 private:
  DEVICE static int element(int row_slot, int column_slot) {
    return column_slot % 2 + 2 * row_slot + column_slot / 2 * 4;
  }

  template <class Job, class Element, class Visit>
  DEVICE void each_quad(const Job& job, int slab, View<Element, 4> state, Visit visit) {
    const int first = first_column_anew(job);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = slab * kSlab + 8 * i + lane() / 4;
      if (!state.data || channel >= job.sweep.channels) continue;
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        visit(job.own(state)[channel], first + 4 * b, at[i / 2][b], i % 2);
      }
    }
  }
};

// Puts what read_rows found, chunk after chunk, into the block's part of the result. Its rows are
// whole patches, end to end.
template <class Config, class Job>
class PartWriter {
  using Piece = common::Packed<typename Config::Part, 8>;
  static constexpr int kEightRows = 8 * Job::kDirection * 4 * Config::kPatches;

  const Job& job;
  const bool adds;  // to what the block's earlier slabs have left
  Piece* place;

 public:
  DEVICE PartWriter(const Job& job, View<typename Config::Part, 5> parts, int slab)
      : job(job), adds(slab != job.split) {
    const auto row = job.own(parts[job.split])[job.token(0, lane() / 4)];
    place = reinterpret_cast<Piece*>(row.data + first_column_anew(job));
  }

  DEVICE void put(int chunk, const Accumulator (&sums)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!job.is_token(chunk, lane() / 4 + 8 * r)) continue;
      common::Quad quads[2] = {Patch<Config>::quad_of(sums[0], r),
                               Patch<Config>::quad_of(sums[1], r)};
      if (adds) {
        const Piece old = place[r * kEightRows];
#pragma unroll
        for (int i = 0; i < 8; ++i) quads[i / 4].at[i % 4] += old[i];
      }
      place[r * kEightRows] = Piece::of([&](int i) { return quads[i / 4].at[i % 4]; });
    }
    ptx::walk(place, 2 * kEightRows * i64(sizeof(Piece)));
  }
};

}  // namespace rwkv8
