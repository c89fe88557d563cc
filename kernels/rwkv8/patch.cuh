// Building blocks of the column warps. Each holds a patch of the state, 32 channels by 32 columns,
// as 2 x 2 blocks of 16 x 16. sweep.cuh describes the roles and the letters.
//
// The columns may be in any order, so a lane takes eight neighbouring ones, four for each block. It
// can then load its own share of v or G from device memory, and store its share of a result there,
// without any exchange between lanes.
#pragma once

#include "ptx/async_copy.cuh"
#include "rwkv8/sweep.cuh"

namespace rwkv8 {

using common::column_slot;
using common::make_block;
using common::row_slot;

template <class Job>
DEVICE int first_column(const Job& job) {
  return 32 * job.warp + 8 * (lane() % 4);
}

// A chunk's rows of v or G in the warp's columns, or their transpose.
template <class Block>
struct Rows {
  Block block[2];

  DEVICE Rows transposed() const { return {block[0].transposed(), block[1].transposed()}; }
};

// left * right^T, over the warp's columns.
template <class Left, class Right>
DEVICE Accumulator product(const Rows<Left>& left, const Rows<Right>& right) {
  return product(left.block[1], right.block[1], product(left.block[0], right.block[0]));
}

// Adds c^T S over 16 channels for each step, where c has been decayed from the chunk's start.
template <int kLimbs, class State>
DEVICE void read_rows(Accumulator (&sums)[2], const common::Block<kLimbs>& transposed_c,
                      const Rows<State>& state) {
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    sums[b] =
        product(transposed_c, common::leading_limbs<kLimbs>(state.block[b]).transposed(), sums[b]);
  }
}

// The shared memory into which rows of kArrays arrays are copied ahead of their use. Each lane
// reads only what it has copied itself.
template <class Config, int kArrays, int kStages = Config::kStages>
struct Staging {
  using Words = common::Vector<u32, 4>;
  static constexpr int kCopies = sizeof(typename Config::Element) / 2;  // for eight elements
  Words at[kStages][kArrays][2][kCopies][32 * Config::kPatches];
};

template <class Config, int kArrays>
struct alignas(16) Staging<Config, kArrays, 0> {};

// Reads v chunk by chunk, and G too if there are two arrays. A step takes less time than a load
// from device memory, so the rows are copied kStages steps ahead. Without stages, they are loaded
// into registers during the step before.
template <class Config, class Job, int kArrays>
class RowReader {
  using Element = const typename Config::Element;
  using Vector = common::Packed<typename Config::Element, 8>;
  using Stages = Staging<Config, kArrays>;
  static constexpr int kStages = Config::kStages;

  const Job& job;
  Stages& stages;
  const View<Element, 4>* arrays[kArrays];
  Element* rows[kArrays];
  Vector vectors[kArrays][2];

 public:
  struct Taken {
    Rows<decltype(common::block_of<Config::kLimbs>(vectors[0], 0))> value, grad;
  };

  template <class... Arrays>
  DEVICE RowReader(const Job& job, Stages& stages, const Arrays&... each)
      : job(job), stages(stages), arrays{&each...} {
#pragma unroll
    for (int n = 0; n < kArrays; ++n) {
      rows[n] = &job.head_slice(
          *arrays[n])[job.token(0, opaque(lane()) / 4)][kStages ? first_column(job) : 0];
    }
#pragma unroll
    for (int chunk = 0; chunk < max(kStages, 1); ++chunk) fetch(chunk);
  }

  DEVICE Taken take(int chunk) {
    if constexpr (kStages > 0) {
      ptx::wait_copies<kStages - 1>();
      each_copy(chunk, [&](int n, int r, int c, const auto& slot) {
        const auto words = slot;
#pragma unroll
        for (int w = 0; w < 4; ++w) vectors[n][r].word[4 * c + w] = words.at[w];
      });
    }
    const auto block = [&](int n, int b) {
      return common::block_of<Config::kLimbs>(vectors[n], 4 * b);
    };
    const Taken taken = {{block(0, 0), block(0, 1)},
                         {block(kArrays - 1, 0), block(kArrays - 1, 1)}};
    fetch(chunk + max(kStages, 1));
    return taken;
  }

  // Waits for the copies in flight, because the next slab's copies go to the same shared memory.
  DEVICE ~RowReader() {
    if constexpr (kStages > 0) ptx::wait_copies<0>();
  }

 private:
  DEVICE void fetch(int chunk) {
    if constexpr (kStages > 0) {
      const bool inside = first_column(job) < job.sweep.columns;
      each_copy(chunk, [&](int n, int r, int c, auto& slot) {
        ptx::start_copy(&slot, rows[n] + 4 * c, inside && job.is_token(chunk, lane() / 4 + 8 * r));
        if (c == Stages::kCopies - 1) skip_eight_rows(n);
      });
      ptx::commit_copies();
    } else {
      const int first = Config::kVectorized ? first_column(job) : opaque(first_column(job));
#pragma unroll
      for (int i = 0; i < 2 * kArrays; ++i) {
        const int n = i / 2, r = i % 2;
        vectors[n][r] = {};
        if (job.is_token(chunk, lane() / 4 + 8 * r)) {
          vectors[n][r] = Vector::template load<Config::kVectorized>(
              {rows[n], {arrays[n]->stride[3]}}, first, job.sweep.columns);
        }
        skip_eight_rows(n);
      }
    }
  }

  DEVICE void skip_eight_rows(int n) {
    ptx::walk(rows[n], 8 * Job::kDirection * arrays[n]->stride[2]);
  }

  template <class Visit>
  DEVICE void each_copy(u32 chunk, Visit visit) {
#pragma unroll
    for (int i = 0; i < kArrays * 2 * Stages::kCopies; ++i) {
      const int n = i / Stages::kCopies / 2, r = i / Stages::kCopies % 2, c = i % Stages::kCopies;
      visit(n, r, c, stages.at[chunk % kStages][n][r][c][32 * job.warp + lane()]);
    }
  }
};

// One float for each of the slab's channels, in shared memory. They are ordered so that one load
// fetches those of a lane's four rows of a patch.
struct ChannelValues {
  common::Quad quads[8];

  DEVICE float& operator[](int channel) { return quads[channel % 8].at[channel / 8]; }
  DEVICE common::Quad of_rows() const { return quads[lane() / 4]; }
};

template <class Config>
struct Patch {
  using Block = common::Block<Config::kLimbs>;
  using Operands = common::SharedBlocks<Config::kLimbs>;
  Accumulator at[2][2] = {};  // [channels, columns]

  Patch() = default;

  template <class Job>
  DEVICE Patch(const Job& job, int slab, View<const float, 4> state) {
    each_quad(job, slab, state, [&](auto row, int first, Accumulator& block, int r) {
      const common::Quad quad = common::load_quad(row, first, job.sweep.columns);
#pragma unroll
      for (int k = 0; k < 4; ++k) block.value[element(r, k)] = quad.at[k];
    });
    decouple_registers();
  }

  template <class Job>
  DEVICE void store(const Job& job, int slab, View<float, 4> state) {
    decouple_registers();
    each_quad(job, slab, state, [&](auto row, int first, const Accumulator& block, int r) {
      common::store_quad(row, first, job.sweep.columns, quad_of(block, r));
    });
  }

  // S = decay S + k^T x for block row `a`, where `k` has been decayed to the chunk's end.
  template <class Input>
  DEVICE void advance(int a, const common::Quad& decay, const Operands& k,
                      const Rows<Input>& transposed_x) {
    const Block keys = k.load(a);
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      // The update is summed apart from the state. Tensor cores truncate as they add, so
      // accumulating onto the state would shrink it a little with every chunk.
      const Accumulator added = product(keys, transposed_x.block[b]);
      at[a][b] = make_block([&](int e) {
        return fmaf(at[a][b].value[e], decay.at[2 * a + row_slot(e)], added.value[e]);
      });
    }
  }

  // Returns block row `a`, split into limbs.
  DEVICE Rows<Block> operand(int a) const {
    return {common::split_by_products<Config::kLimbs>(at[a][0]),
            common::split_by_products<Config::kLimbs>(at[a][1])};
  }

  DEVICE static common::Quad quad_of(const Accumulator& block, int r) {
    const float* x = block.value;
    return {x[element(r, 0)], x[element(r, 1)], x[element(r, 2)], x[element(r, 3)]};
  }

 private:
  // Vector loads and stores need different elements in adjacent registers than mma does. Without
  // this copy the state would keep their order, and be moved between registers in every step.
  DEVICE void decouple_registers() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Accumulator& block = at[i / 2][i % 2];
      block = make_block([&](int e) { return opaque(block.value[e]); });
    }
  }

  DEVICE static int element(int row_slot, int column_slot) {
    return column_slot % 2 + 2 * row_slot + column_slot / 2 * 4;
  }

  template <class Job, class Element, class Visit>
  DEVICE void each_quad(const Job& job, int slab, View<Element, 4> state, Visit visit) {
    const int first = opaque(first_column(job)), top = opaque(slab) * kSlab + opaque(lane()) / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = top + 8 * i;
      if (!state.data || channel >= job.sweep.channels) continue;
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        visit(job.head_slice(state)[channel], first + 4 * b, at[i / 2][b], i % 2);
      }
    }
  }
};

// Writes the sums of read_rows, chunk by chunk, to the block's part of the result. The rows of a
// part are contiguous, and padded to 32 * kPatches columns.
template <class Config, class Job>
class PartWriter {
  using Vector = common::Packed<typename Config::Part, 8>;
  static constexpr int kEightRows = 8 * Job::kDirection * 4 * Config::kPatches;

  const Job& job;
  const bool accumulates;  // adds to what the block's earlier slabs have stored
  Vector* target;

 public:
  DEVICE PartWriter(const Job& job, View<typename Config::Part, 5> parts, int slab)
      : job(job), accumulates(slab >= job.sweep.splits) {
    const auto row = job.head_slice(parts[job.split])[job.token(0, opaque(lane()) / 4)];
    target = reinterpret_cast<Vector*>(row.data + opaque(first_column(job)));
  }

  DEVICE void put(int chunk, const Accumulator (&sums)[2]) {
    common::Quad quads[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) quads[i / 2][i % 2] = Patch<Config>::quad_of(sums[i % 2], i / 2);
    const auto valid = [&](int r) { return job.is_token(chunk, lane() / 4 + 8 * r); };
    if (accumulates) {
      Vector old[2] = {};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (valid(r)) old[r] = target[r * kEightRows];
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) quads[i / 8][i / 4 % 2].at[i % 4] += old[i / 8][i % 8];
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Vector vector = Vector::of([&](int i) { return quads[r][i / 4].at[i % 4]; });
#pragma unroll
      for (u32 w = 0; w < sizeof(Vector) / 4; w += 4) {
        ptx::store_16_bytes_if(valid(r), target[r * kEightRows].word + w, vector.word + w);
      }
    }
    ptx::walk(target, 2 * kEightRows * i64(sizeof(Vector)));
  }
};

}  // namespace rwkv8
