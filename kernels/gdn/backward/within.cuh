// Computes what links two tokens of the same segment: A and B of call.cuh, and their paths.
//
// A block owns a segment of a key head, and a warp one pair of chunks: a later one that reads the
// state and an earlier one, or the same, that writes it. The warps on the diagonal also write dV
// and dbeta. The slabs arrive through pipeline.cuh, which has the only barriers.
#pragma once

#include "gdn/backward/call.cuh"
#include "gdn/backward/pipeline.cuh"

namespace gdn::backward::within {

constexpr int kThreads = 32 * kPairs;

template <class Config>
using Stage = typename Slab<Config>::Tokens;

// column_sum gives each lane the sum of column fragment_column(column_element()).
DEVICE int column_element() { return lane() / 4 % 2 + lane() / 8 % 2 * 4; }

DEVICE float column_sum(const Accumulator& block) {
  const float* x = block.value;
  const float own[4] = {x[0] + x[2], x[1] + x[3], x[4] + x[6], x[5] + x[7]};
  const float half = common::sum_lanes_scattered<16, 4, 4>(own);
  return half + __shfl_xor_sync(common::kAllLanes, half, 16);
}

template <class Config>
class Pair {
  using Block = typename Config::Block;

  const Segment<Config>& segment;
  const int later, earlier;  // chunks of the segment
  // Until A and B are complete, their tiles hold Q K^T and K K^T, which frees registers.
  Tile<Config>& a_tile = segment.keys().a[pair_of(later, earlier)];
  Tile<Config>& b_tile = segment.keys().b[pair_of(later, earlier)];
  Accumulator a = {}, b = {};

 public:
  DEVICE Pair(const Segment<Config>& segment, int later, int earlier)
      : segment(segment), later(later), earlier(earlier) {
    const KeySegment<Config>& keys = segment.keys();
    Accumulator by_query = {}, by_key = {};
#pragma unroll 2
    for (int i = 0; i < kKeyBlocks<Config>; ++i) {
      const auto written = keys.k[earlier][i].load();
      by_query = product(keys.q[later][i].load(), written, by_query);
      by_key = product(keys.k[later][i].load(), written, by_key);
    }
    a_tile.store(Block::of(by_query));
    b_tile.store(Block::of(by_key));
  }

  // Adds one value head's share of A and B, and stores its paths.
  template <class Slabs>
  DEVICE void add(int member, Slabs& slabs) {
    ValueSegment<Config>& values = segment.values(member);
    const int head = segment.head(member);
    const RowValues beta = RowValues::load(values.beta + later * kChunk);
    const auto dv = segment.template rows<Config::kValueSize>(segment.call.dv, head, later);
    Accumulator by_query = {}, by_key = {};
#pragma unroll 1
    for (int i = 0; i < kValueBlocks<Config>; ++i) {
      const Stage<Config>& slab = slabs.next();
      const Block e = slab.e[earlier].fetch(), z = slab.z[later].fetch();
      by_query = product(slab.grad[later].fetch(), e, by_query);
      by_key = product(z, e, by_key);
      if (later == earlier) dv.store(i, scale_rows(z.widened(), beta));
    }

    if (later == earlier && holds_diagonal()) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int t = later * kChunk + fragment_row(2 * r);
        segment.tokens.of(segment.call.dbeta, head)
            .store_if(t < segment.tokens.length, t, diagonal(by_key).slot[r]);
      }
    }

    const double* read_at = values.c + later * kChunk;
    const double* written_at = values.c + earlier * kChunk;
    const common::ColumnValues written_beta = values.prepared[earlier].beta.for_block(0);
    const Accumulator qk = a_tile.load().widened(), kk = b_tile.load().widened();
    Accumulator paths;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int t = fragment_row(e), s = fragment_column(e);
      const bool before = earlier < later || s < t;
      const float weight = decay_between(written_at[s], read_at[t]) * written_beta(e);
      const float own_a = before || s == t ? segment.call.scale * weight * by_query.value[e] : 0.f;
      const float own_b = before ? -beta(e) * weight * by_key.value[e] : 0.f;
      paths.value[e] = before ? own_a * qk.value[e] + own_b * kk.value[e] : 0.f;
      a.value[e] += own_a;
      b.value[e] += own_b;
    }

    // A path counts for the tokens after its write, up to its read. Since dg_t sums `ends` from t
    // on, it is added at the reading token and subtracted at the writing one.
    const auto ends = values.ends + kKeyBlocks<Config>;
    row_sums(paths).store(ends[earlier] + later * kChunk);
    const float written = column_sum(paths);
    const int writer = earlier * kChunk + fragment_column(column_element());
    if (lane() < 16) ends[later + 1][writer] = -written;
  }

  DEVICE void store() const {
    a_tile.store(Block::of(a));
    b_tile.store(Block::of(b));
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const Segment<Config> segment(call, blockIdx.x);
  if (segment.tokens.length == 0) return;
  auto slabs = make_slab_pipeline<Stage<Config>>(
      segment,
      [](Stage<Config>& stage, const Slab<Config>& slab) { copy<kThreads>(stage, &slab.tokens); });
  const int warp = common::warp(), later = later_of(warp);
  Pair<Config> pair(segment, later, warp - pair_of(later, 0));
  for (int member = 0; member < segment.group_size(); ++member) pair.add(member, slabs);
  pair.store();
}

}  // namespace gdn::backward::within
