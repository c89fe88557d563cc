// Computes what depends on neither S nor dS; call.cuh has the formulas. A block owns a segment of a
// key head, and a warp one chunk: it forms K K^T and Q K^T once, then G and P for each value head.
// There is no barrier.
//
// G is solved with Config::FinerBlock, which on tensor cores has one more limb than the other
// operands, because its errors grow where keys repeat.
#pragma once

#include "gdn/backward/call.cuh"
#include "gdn/segments/solve.cuh"

namespace gdn::backward::prepare {

constexpr int kThreads = 32 * kChunks;

using common::ColumnValues;
using common::kAllLanes;

struct Products {
  Accumulator key_key, query_key;
};

// Stores a chunk's q and k as tiles, normalised if the call asks, and returns K K^T and Q K^T.
template <class Config>
DEVICE Products write_keys(const Segment<Config>& segment, int chunk,
                           Reach<kScaled<Config>>& reach) {
  using Block = typename Config::RowBlock;
  constexpr int kSize = kPaddedKeySize<Config>;
  const auto q = segment.template rows<kSize>(segment.call.q, segment.key_head, chunk);
  const auto k = segment.template rows<kSize>(segment.call.k, segment.key_head, chunk);
  RowValues query_scale = {1.f, 1.f}, key_scale = query_scale;
  if (segment.call.normalize) {
    query_scale = inverse_norms<Config>(q);
    key_scale = inverse_norms<Config>(k);
  }
  KeySegment<Config>& keys = segment.keys();
  query_scale.store(keys.query_scale + chunk * kChunk);
  key_scale.store(keys.key_scale + chunk * kChunk);

  // The compiler moves no load above a store, so several blocks are loaded before any is stored.
  constexpr int kAtOnce = 4;
  Products products = {};
  float largest_key = 0.f, largest_query = 0.f;
#pragma unroll 1
  for (int first = 0; first < kKeyBlocks<Config>; first += kAtOnce) {
    Accumulator queries[kAtOnce], raw_keys[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      queries[i] = q.load(first + i);
      raw_keys[i] = k.load(first + i);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= kKeyBlocks<Config>) break;
      const Block query = Block::of(scale_rows(queries[i], query_scale));
      const Block key = Block::of(scale_rows(raw_keys[i], key_scale));
      if constexpr (kScaled<Config>) {
        largest_key = fmaxf(largest_key, common::largest_in_lane(raw_keys[i]));
        largest_query = fmaxf(largest_query, common::largest_in_lane(queries[i]));
      }
      keys.q[chunk][first + i].store(query);
      keys.k[chunk][first + i].store(key);
      products = {product(key, key, products.key_key), product(query, key, products.query_key)};
    }
  }
  if constexpr (kScaled<Config>) {
    const auto reach_of = [&](float largest) {
      return kChunk *
             (segment.call.normalize ? 1.f : fmaxf(common::max_lanes(largest), 1.f / kChunk));
    };
    reach = {reach_of(largest_key), reach_of(largest_query)};
  }
  return products;
}

// Clamps a reset (a hugely negative gate) to a decay that exp2 still flushes to zero. NaN passes.
DEVICE float clamped(float gate) { return gate < -100.f ? -100.f : gate; }

// The running sum c of a segment's gates: `own` at token lane % 16 of `chunk`, `before` just before
// that chunk, and `last` at the segment's end.
struct GateSums {
  double own, before, last;

  // Lane l has the gates of tokens 2 l and 2 l + 1.
  DEVICE GateSums(float even, float odd, int chunk) {
    double sum = double(clamped(even)) + clamped(odd);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const double below = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane() >= distance) sum += below;
    }
    const int first = chunk * kChunk / 2, holder = first + lane() % kChunk / 2;
    const double previous = __shfl_up_sync(kAllLanes, sum, 1), start = lane() ? previous : 0.;
    const double at_even = __shfl_sync(kAllLanes, start + clamped(even), holder);
    const double at_odd = __shfl_sync(kAllLanes, sum, holder);
    own = lane() % 2 ? at_odd : at_even;
    before = __shfl_sync(kAllLanes, start, first);
    last = __shfl_sync(kAllLanes, sum, 31);
  }

  DEVICE double at(int token) const { return __shfl_sync(kAllLanes, own, token); }
};

template <class Config>
DEVICE void write_chunk(ValueSegment<Config>& values, int chunk, const Products& products,
                        const GateSums& c, float beta, float scale) {
  using Block = typename Config::Block;
  PreparedChunk<Config>& prepared = values.prepared[chunk];
  const double chunk_end = c.at(kChunk - 1);
  if (lane() < kChunk) {
    const int t = chunk * kChunk + lane();
    prepared.from_start[lane()] = decay_between(c.before, c.own);
    prepared.to_end[lane()] = decay_between(c.own, chunk_end);
    prepared.beta[lane()] = values.beta[t] = beta;
    values.c[t] = c.own;
    values.from_start[t] = decay_between(0., c.own);
    values.to_end[t] = decay_between(c.own, c.last);
  }

  const double later[2] = {c.at(fragment_row(0)), c.at(fragment_row(2))};
  ColumnValues minus_beta;
  Accumulator n, p;
#pragma unroll
  for (int slot = 0; slot < 4; ++slot) {
    const int upper = slot % 2 + slot / 2 * 4, s = fragment_column(upper);
    const double earlier = c.at(s);
    minus_beta.slot[slot] = -__shfl_sync(kAllLanes, beta, s);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int e = upper + 2 * r, t = fragment_row(e);
      const float decay = decay_between(earlier, later[r]);
      n.value[e] = s < t ? decay * products.key_key.value[e] : 0.f;
      p.value[e] = s <= t ? scale * decay * products.query_key.value[e] : 0.f;
    }
  }
  prepared.p.store(Block::of(p));
  prepared.g.store(Block::of(solve<typename Config::FinerBlock>(n, minus_beta)));
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const Segment<Config> segment(call, blockIdx.x);
  const int chunk = common::warp(), length = segment.tokens.length;
  if (length == 0) return;
  Reach<kScaled<Config>> reach;
  const Products products = write_keys(segment, chunk, reach);
  for (int member = 0; member < segment.group_size(); ++member) {
    const auto g = segment.tokens.of(call.g, segment.head(member));
    const auto betas = segment.tokens.of(call.beta, segment.head(member));
    const float beta = betas.load_padded(chunk * kChunk + lane() % kChunk, length);
    const GateSums c(g.load_padded(2 * lane(), length), g.load_padded(2 * lane() + 1, length),
                     chunk);
    write_chunk(segment.values(member), chunk, products, c, beta, call.scale);
    if constexpr (kScaled<Config>)
      static_cast<Reach<true>&>(segment.values(member).prepared[chunk]) = reach;
  }
}

}  // namespace gdn::backward::prepare
