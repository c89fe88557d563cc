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

// A chunk's rows of v or G in the warp's columns.
template <class Config>
struct Rows {
  using Piece = common::Packed<typename Config::Element, 8>;
  Piece pieces[2];

  template <class Job>
  DEVICE static Rows fetch(const Job& job, View<const typename Config::Element, 4> array,
                           int chunk) {
    Rows rows = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int step = lane() / 4 + 8 * r;
      if (job.is_token(chunk, step)) {
        rows.pieces[r] = Piece::template load<Config::kWhole>(
            job.own(array)[job.token(chunk, step)], first_column(job), job.sweep.columns);
      }
    }
    return rows;
  }

  DEVICE auto block(int b) const { return common::block_of(pieces, 4 * b); }
};

// A value for each of the slab's channels, in shared memory.
struct ByChannel {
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
  DEVICE void load(const Job& job, int slab, View<const float, 4> state) {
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
  DEVICE void advance(const ByChannel& decay, const Operands& k, const Rows<Config>& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Accumulator& block = at[i / 2][i % 2];
      block = make_block([&](int e) { return block.value[e] * decay.of_row(i / 2, e); });
    }
    const Block keys[2] = {k.load(0), k.load(1)};
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      const auto turned = x.block(b).turned();
#pragma unroll
      for (int a = 0; a < 2; ++a) at[a][b] = product(keys[a], turned, at[a][b]);
    }
  }

  // c^T S + scores x for each step, where `c` has been decayed from the chunk's start.
  DEVICE void read_rows(Accumulator (&sums)[2], const Operands& c, const Block& scores,
                        const Rows<Config>& x) const {
    const Block readers[2] = {c.template load<true>(0), c.template load<true>(1)};
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      sums[b] = product(scores, x.block(b).turned());
#pragma unroll
      for (int a = 0; a < 2; ++a)
        sums[b] = product(readers[a], Block::of(at[a][b]).turned(), sums[b]);
    }
  }

  template <class Findings>
  DEVICE void read_columns(Findings& findings, int warp, const Rows<Config>& y,
                           const Rows<Config>& x) const {
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      const Accumulator half = product(Block::of(at[a][0]), y.block(0));
      findings.store(warp, a, product(Block::of(at[a][1]), y.block(1), half));
    }
    findings.store(warp, 2, product(y.block(1), x.block(1), product(y.block(0), x.block(0))));
  }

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
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = slab * kSlab + 8 * i + lane() / 4;
      if (!state.data || channel >= job.sweep.channels) continue;
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        visit(job.own(state)[channel], first_column(job) + 4 * b, at[i / 2][b], i % 2);
      }
    }
  }
};

// Puts what read_rows found into the block's part of the result, whose rows are whole patches.
template <class Config, class Job>
DEVICE void store_part(const Job& job, View<typename Config::Part, 5> parts, int chunk, bool add,
                       const Accumulator (&sums)[2]) {
  using Part = typename Config::Part;
  using Piece = common::Packed<Part, 8>;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int step = lane() / 4 + 8 * r;
    if (!job.is_token(chunk, step)) continue;
    Piece& place =
        *(Piece*)(job.own(parts[job.split])[job.token(chunk, step)].data + first_column(job));
    const Piece old = add ? place : Piece{};
    place =
        Piece::of([&](int i) { return Patch<Config>::quad_of(sums[i / 4], r).at[i % 4] + old[i]; });
  }
}

}  // namespace rwkv8
