// Computes A, B and dbeta of gradients.cuh, which need no gate. A and B are stored with their
// transposes added, so that across.cuh finds all that concerns a token in that token's row.
//
// A block owns a segment of one value head, and a warp one pair of its blocks of 16 tokens. The
// slabs arrive through common/pipeline.cuh, which has the only barriers.
#pragma once

#include "gdn/kda/gradients.cuh"

namespace gdn::kda::within {

constexpr int kThreads = 32 * kPairs;

template <class Config>
using Stage = typename Slab<Config>::Tokens;

template <class Config>
DEVICE void store_mirrored(Tile<Config> (&tiles)[kChunks][kChunks], int later, int earlier,
                           const Accumulator& x) {
  using Block = typename Config::Block;
  const Block block = Block::of(x), mirrored = block.transposed();
  if (later != earlier) {
    tiles[later][earlier].store(block);
    tiles[earlier][later].store(mirrored);
  } else {
    const Accumulator upper = mirrored.widened();
    tiles[later][later].store(Block::of(make_block([&](int e) {
      return fragment_row(e) > fragment_column(e) ? x.value[e] : upper.value[e];
    })));
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call, const Scratch<Config>& scratch,
                const Gradients<Config>& gradients) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Segment<Config> segment(call, scratch, blockIdx.x / call.value_heads,
                                blockIdx.x % call.value_heads);
  if (segment.length == 0) return;
  SavedSegment<Config>& saved = scratch.saved[segment.entry];
  auto slabs = make_pipeline<Stage<Config>, Config::kStages>(
      kValueBlocks<Config>, [slab = saved.slabs](Stage<Config>& stage) mutable {
        copy<kThreads>(stage, &slab++->tokens);
      });
  const int warp = common::warp(), later = later_of(warp), earlier = warp - pair_of(later, 0);
  const Betas read_betas = segment.betas(later), written_betas = segment.betas(earlier);

  Accumulator by_query = {}, by_key = {};
#pragma unroll 1
  for (int i = 0; i < kValueBlocks<Config>; ++i) {
    const Stage<Config>& slab = slabs.next();
    const auto errors = slab.e[earlier].fetch_right();
    by_query = product(slab.grad[later].fetch(), errors, by_query);
    by_key = product(slab.z[later].fetch(), errors, by_key);
  }

  const ColumnValues written_beta = written_betas.by_column();
  const Accumulator a = scale_columns(by_query, common::scaled(written_beta, call.scale));
  const Accumulator b =
      scale_columns(scale_rows(by_key, read_betas.by_row()), common::scaled(written_beta, -1.f));
  store_mirrored<Config>(saved.pairs.a, later, earlier, a);
  store_mirrored<Config>(saved.pairs.b, later, earlier, b);
  if (later != earlier || !holds_diagonal()) return;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int t = 16 * later + fragment_row(2 * r);
    saved.pairs.a_diagonal[t] = diagonal(a).slot[r];
    segment.select(gradients.dbeta, segment.head)
        .store_if(t < segment.length, t, diagonal(by_key).slot[r]);
  }
}

}  // namespace gdn::kda::within
