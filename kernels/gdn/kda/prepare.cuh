// Writes the PreparedChunks of chunk.cuh. A block owns a segment of one value head, and a warp 16
// of its tokens, whose channels it takes 16 at a time.
//
// If a chunk is 16 tokens, the warps work alone. If it is the whole segment, each warp also forms
// its blocks of N and P left of the diagonal, with a pivot at the end of each earlier block. The
// warps then meet at one barrier for every 16 channels, and at one more to solve for G.
//
// G is solved with Config::FinerBlock, which on tensor cores has one more limb than the other
// operands, because its errors grow where keys repeat.
#pragma once

#include "gdn/kda/chunk.cuh"
#include "gdn/kda/decays.cuh"
#include "gdn/kda/staged_rows.cuh"
#include "gdn/segments/solve.cuh"
#include "ptx/pdl.cuh"

namespace gdn::kda::prepare {

constexpr int kThreads = 32 * kChunks;

template <class Config>
struct Inputs {
  StagedRows<typename Config::Element, kKeyBlocks<Config>> q, k;
  StagedRows<typename Config::Gate, kKeyBlocks<Config>> g;
};

// What the warps of a long chunk tell each other about 16 channels.
template <class Config>
struct Exchange {
  Tile<Config> keys[kChunks];  // decayed to the end of their own block
  ColumnVector<16> decays[kChunks];
};

// Only a kernel with Config::kStaged has shared memory, and long chunks need that.
template <class Config>
struct Shared {
  union {
    Inputs<Config> inputs[kChunks];
    // -beta N below the diagonal, and beta G on it.
    Stored<typename Config::FinerBlock> triangle[Config::kTokenBlocks > 1 ? kPairs : 1];
  };
  // Double-buffered: the next channels may be written while these are still being read.
  Exchange<Config> exchanges[2];
};

template <class Config>
class TokenBlock {
  using Block = typename Config::Block;
  using FinerBlock = typename Config::FinerBlock;
  static constexpr int kBlocks = Config::kTokenBlocks;

  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  PreparedChunk<Config>& prepared;
  const int own;  // the block's place in its chunk
  // The warp's blocks of -N and P, by their distance from the diagonal. Until `finish`, the
  // diagonal block of N lies below the diagonal of `own_pairs`, and that of P^T above it.
  Accumulator n[kBlocks] = {}, p[kBlocks] = {}, own_pairs = {};
  RowValues p_diagonal = {};

 public:
  DEVICE TokenBlock(PreparedChunk<Config>& prepared, int own) : prepared(prepared), own(own) {}

  // Takes channel block i. `q` includes the output's scale.
  DEVICE void add(int i, const Accumulator& q, const Accumulator& k, const Accumulator& g) {
    const Gates<Config> gates(g);
    add_own_pairs(q, k, gates);
    const Accumulator exponents = sums_to(kToStart, gates), from_start = decays_of(exponents);
    Accumulator query_in = times(q, from_start),
                key_in = times(common::scaled(k, -1.f), from_start);
    Accumulator key_out = times(k, decays_of(sums_to(kToEnd, gates)));
    const ColumnValues decay = block_decay(at_last_token(exponents), at_last_token(from_start));
    if constexpr (kBlocks > 1) {
      add_other_blocks(i, query_in, key_in, key_out, decay);
    } else if (holds_last_token()) {
      prepared.decay.stored[4 * i + lane() % 4] = decay;
    }
    prepared.query_in.store(own, i, Block::of(query_in));
    prepared.key_in.store(own, i, Block::of(key_in));
    prepared.key_out.store(own, i, Block::of(key_out));
  }

  DEVICE void finish(const RowValues& row_betas, const ColumnValues& column_betas) {
    const RowValues own_dots = {common::sum_lanes<4>(p_diagonal.slot[0]),
                                common::sum_lanes<4>(p_diagonal.slot[1])};
    const Accumulator transposed = make_block([&](int e) {
      const int t = fragment_column(e), s = fragment_row(e);
      return s < t ? own_pairs.value[e] : s == t ? own_dots(e) : 0.f;
    });
    prepared.p.store(own, own, Block::of(transposed).transposed());
#pragma unroll
    for (int d = 1; d < kBlocks; ++d) {
      if (d <= own) prepared.p.store(own, own - d, Block::of(p[d]));
    }
    n[0] = make_block(
        [&](int e) { return fragment_column(e) < fragment_row(e) ? -own_pairs.value[e] : 0.f; });
    if (lane() < 4) prepared.beta.stored[4 * own + lane()] = column_betas;
    const Accumulator g = solve<FinerBlock>(n[0], column_betas);
    prepared.g.store(own, own, Block::of(g));
    if constexpr (kBlocks > 1) solve_other_blocks(g, row_betas);
  }

 private:
  DEVICE static Accumulator sums_to(int pivot, const Gates<Config>& gates) {
    return gates.sums(gates_between<typename Config::GateBlock>(pivot));
  }

  DEVICE void add_own_pairs(const Accumulator& q, const Accumulator& k,
                            const Gates<Config>& gates) {
#pragma unroll
    for (int e = 0; e < 8; ++e) p_diagonal.slot[common::row_slot(e)] += q.value[e] * k.value[e];
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Accumulator factor = decays_of(sums_to(level, gates)), keys = times(k, factor);
      const Accumulator added = product(
          Block::of(keys), Block::of(queries_after_pivot(q, keys, factor, level)), own_pairs);
      // Only the pairs of this level have the right decay, so the product's other sums are dropped.
      own_pairs = make_block(
          [&](int e) { return is_of_level(e, level) ? +added.value[e] : +own_pairs.value[e]; });
    }
  }

  // The decay multiplies the state again and again, so a bias of one unit in its last place would
  // build up. Where the rows have the digits to show that, it is correctly rounded near 1.
  DEVICE static ColumnValues block_decay(const ColumnValues& exponents, ColumnValues decay) {
    if constexpr (kSame<typename Config::Element, float>) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (exponents.slot[c] > -0.5f)
          decay.slot[c] = 1.f + expm1f(exponents.slot[c] * 0.693147181f);
      }
    }
    return decay;
  }

  // On the way, it extends the three operands' decays from the block's ends to the chunk's.
  DEVICE void add_other_blocks(int i, Accumulator& query_in, Accumulator& key_in,
                               Accumulator& key_out, const ColumnValues& decay) {
    Exchange<Config>& exchange = shared.exchanges[i % 2];
    exchange.keys[own].store(Block::of(key_out));
    if (holds_last_token()) exchange.decays[own].stored[lane() % 4] = decay;
    __syncthreads();
    ColumnValues after = {1.f, 1.f, 1.f, 1.f};
#pragma unroll
    for (int d = 1; d < kBlocks; ++d) {
      const u32 other = u32(own - d) % kBlocks;
      const ColumnValues other_decay = exchange.decays[other].for_block(0);
      if (d <= own) {
        const Block keys = exchange.keys[other].fetch_right();
        n[d] = product(Block::of(key_in), keys, n[d]);
        p[d] = product(Block::of(query_in), keys, p[d]);
        key_in = scale_columns(key_in, other_decay);
        query_in = scale_columns(query_in, other_decay);
      } else {
        after = after * other_decay;
      }
    }
    key_out = scale_columns(key_out, after);
    if (own == 0 && lane() < 4)
      prepared.decay.stored[4 * i + lane()] = exchange.decays[0].for_block(0) * after;
  }

  // Solves G (I + beta N) = -N from the right, so that no warp needs another's row of G:
  //     G[w][j] = (-N[w][j] - sum_{m > j} G[w][m] beta N[m][j]) (I + beta G[j][j])
  DEVICE void solve_other_blocks(const Accumulator& diagonal, const RowValues& beta) {
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) {
      const Accumulator x = scale_rows(d == 0 ? diagonal : n[d], beta);
      if (d <= own) shared.triangle[pair_of(own, own - d)].store(FinerBlock::of(x));
    }
    __syncthreads();
    FinerBlock row[kBlocks] = {FinerBlock::of(diagonal)};
#pragma unroll
    for (int d = 1; d < kBlocks; ++d) {
      if (d > own) break;
      const auto column = [&](int m) {
        return shared.triangle[pair_of(m, own - d)].fetch_transposed();
      };
      Accumulator sum = n[d];
#pragma unroll
      for (int nearer = 0; nearer < d; ++nearer)
        sum = product(row[nearer], column(own - nearer), sum);
      sum = product(FinerBlock::of(sum), column(own - d), sum);
      row[d] = FinerBlock::of(sum);
      prepared.g.store(own, own - d, Block::of(sum));
    }
  }
};

// `q`, `k` and `g` are Rows or StagedRows.
template <class Config, class KeyRows, class GateRows>
DEVICE void write_block(const Segment<Config>& segment, const Scratch<Config>& scratch, int j,
                        const KeyRows& q, const KeyRows& k, const GateRows& g) {
  const Betas betas = segment.betas(j);
  RowValues query_scale = {1.f, 1.f}, key_scale = query_scale;
  if constexpr (Config::kNormalize) {
    ptx::wait_copies<1>();
    __syncwarp();
    query_scale = inverse_norms<Config>(q);
    key_scale = inverse_norms<Config>(k);
    if (scratch.saved) {
      query_scale.store(scratch.saved[segment.entry].query_scale + 16 * j);
      key_scale.store(scratch.saved[segment.entry].key_scale + 16 * j);
    }
  }
  for (float& factor : query_scale.slot) factor *= segment.call.scale;
  ptx::wait_copies<0>();
  __syncwarp();

  constexpr int kBlocks = Config::kTokenBlocks;
  TokenBlock<Config> block(scratch.prepared[segment.entry][j / kBlocks], j % kBlocks);
#pragma unroll 1
  for (int i = 0; i < kKeyBlocks<Config>; ++i)
    block.add(i, scale_rows(q.load(i), query_scale), scale_rows(k.load(i), key_scale), g.load(i));
  block.finish(betas.by_row(), betas.by_column());
}

template <class Config>
DEVICE void run(const Call<Config>& call, const Scratch<Config>& scratch) {
  static_assert(Config::kStaged || Config::kTokenBlocks == 1);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  // From last to first, so that the scan finds its first chunks in L2.
  const u32 entry = gridDim.x - 1 - blockIdx.x;
  const Segment<Config> segment(call, scratch, entry / call.value_heads, entry % call.value_heads);
  if (segment.length == 0) return;
  const int j = common::warp();
  const auto q = segment.rows(segment.q(), j), k = segment.rows(segment.k(), j);
  const auto g = segment.rows(segment.g(), j);
  if constexpr (Config::kStaged) {
    Inputs<Config>& staged = ptx::shared_memory<Shared<Config>>().inputs[j];
    staged.q.start(q);
    staged.k.start(k);
    ptx::commit_copies();
    staged.g.start(g);
    ptx::commit_copies();
    write_block(segment, scratch, j, staged.q, staged.k, staged.g);
  } else {
    write_block(segment, scratch, j, q, k, g);
  }
}

}  // namespace gdn::kda::prepare
