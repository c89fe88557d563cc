// Writes the PreparedChunks of prepared.cuh. A warp owns one chunk of one key head: it forms K K^T
// and Q K^T once, then M and P for each value head that shares those keys. Lane t holds token t's
// scalars.
//
// A dot product may take its channels in any order, so the operands are loaded straight from device
// memory, 16 bytes a lane. There is no shared memory and no barrier.
#pragma once

#include "gdn/sm80/prepared.cuh"

namespace gdn::sm80::prepare {

constexpr int kWarps = 4, kThreads = 32 * kWarps;

// 32 channels of a chunk's q or k. A lane holds eight of them for each token lane / 4 + 8 i.
template <class Config>
struct Rows {
  using Element = typename Config::Element;
  common::Packed<Element, 8> vectors[4];

  DEVICE Rows(View<const Element, 2> rows, int tokens, int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int t = lane() / 4 + 8 * i;
      vectors[i] = common::Packed<Element, 8>::template load<true>(
          rows[t], first + lane() % 4 * 8, t < tokens ? Config::kKeySize : 0);
    }
  }

  DEVICE Operand block(int i, int half) const {
    const u32 *upper = vectors[2 * i].word + 2 * half, *lower = vectors[2 * i + 1].word + 2 * half;
    return {upper[0], lower[0], upper[1], lower[1]};
  }

  DEVICE void add_squares(float (&squares)[4]) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) squares[i % 4] += vectors[i % 4][i / 4] * vectors[i % 4][i / 4];
  }
};

// K K^T, Q K^T and the norms, which all value heads of a key head share. Block (i, j) of a lower
// triangle has index i + j.
template <class Config>
struct Products {
  Accumulator key_key[3] = {}, query_key[3] = {};
  float key_scale = 1.f, query_scale = 1.f;
  float key_length = 1.f;  // after normalisation; used only with gains

  template <class Array>
  DEVICE Products(Array q, Array k, int tokens) {
    using Element = typename Config::Element;
    float key_squares[4] = {}, query_squares[4] = {};
#pragma unroll
    for (int first = 0; first < Config::kKeySize; first += 32) {
      const Rows<Config> keys(k, tokens, first), queries(q, tokens, first);
#pragma unroll
      for (int i = 0; i < 6; ++i) {
        const int n = i % 3, half = i / 3;
        const Operand right = swap_corners(keys.block(n / 2, half));
        key_key[n] = ptx::mma<Element>(keys.block(n > 0, half), right, key_key[n]);
        query_key[n] = ptx::mma<Element>(queries.block(n > 0, half), right, query_key[n]);
      }
      keys.add_squares(key_squares);
      queries.add_squares(query_squares);
    }
    if constexpr (Config::kNormalize) {
      key_scale = row_scale(lane_total(key_squares));
      query_scale = row_scale(lane_total(query_squares));
    } else if constexpr (kHasGains<Config>) {
      // The diagonal of K K^T has the squares at less cost.
      const auto own = [&](int n, int e) {
        const float x = lane() / 4 % 2 ? key_key[n].value[e + 1] : key_key[n].value[e];
        return lane() % 4 == lane() / 8 ? x : 0.f;
      };
      key_length = length_of(lane_total({own(0, 0), own(0, 6), own(2, 0), own(2, 6)}));
    }
  }

 private:
  // Sums each row's squares over its four lanes, and gives token t's sum to lane t.
  DEVICE static float lane_total(const float (&squares)[4]) {
    const float sum = common::sum_lanes_scattered<4>(squares);
    return __shfl_sync(common::kAllLanes, sum, lane() % 8 * 4 + lane() / 8);
  }
};

// The coefficients of gdn/gains.cuh. `growth` is the lane's largest |M|.
template <class Config>
DEVICE void write_bounds(PreparedChunk& prepared, const Products<Config>& x, float beta, float c,
                         float last, float growth) {
  const TokenSizes token[1] = {{beta, x.key_length, x.key_scale, ptx::exp2(last - c),
                                beta * x.key_length, beta * x.key_scale}};
  const Bound bound = bound_next_state<Config>(token, ptx::exp2(last));
  growth = Config::kNormalize ? 1.f : max_lanes(growth);
  if (lane() > 0) return;
  prepared.recall_bound = bound_recall<Config>(ptx::exp2(c));
  prepared.next_state_bound = {growth * bound.by_state, growth * bound.by_input};
}

template <class Config>
DEVICE void write_chunk(PreparedChunk& prepared, const Products<Config>& x, float gate,
                        float beta) {
  using Element = typename Config::Element;
  constexpr bool kGains = kHasGains<Config>;
  // The factors of a token that writes, and the part of beta that is left for it as it reads.
  const float writer = kGains ? beta * x.key_scale : x.key_scale, reader_beta = kGains ? 1.f : beta;
  const float query_scale = kGains ? kPGain<Config> * x.query_scale : x.query_scale;
  const float c = common::running_sum(clamped_log2(gate));
  const float last = __shfl_sync(common::kAllLanes, c, kChunk - 1);
  prepared.key_from_start[lane()] = ptx::exp2(c) * x.key_scale;
  prepared.key_to_end[lane()] = ptx::exp2(last - c) * writer;
  prepared.query_from_start[lane()] = ptx::exp2(c) * query_scale;
  if (lane() == 0) prepared.chunk_decay = ptx::exp2(last);

  Accumulator minus_a[3];
#pragma unroll
  for (int n = 0; n < 3; ++n) {
    const int i = n > 0, j = n / 2;
    const ByRow later(c, i), key_weight(-reader_beta * x.key_scale, i);
    const common::ColumnValues earlier = by_column(c, j);
    Accumulator decay = make_block([&](int e) {
      const float power = ptx::exp2(later(e) - earlier(e));
      return j < i || common::fragment_column(e) <= common::fragment_row(e) ? power : 0.f;
    });
    Accumulator p = x.query_key[n];
    if constexpr (Config::kNormalize) {
      const ByRow query_weight(query_scale, i);
      decay = scale_columns(decay, by_column(writer, j));
      p = make_block([&](int e) { return p.value[e] * query_weight(e); });
    } else if constexpr (kGains) {
      decay = scale_columns(decay, by_column(writer, j));
    }
    p = make_block([&](int e) { return p.value[e] * decay.value[e]; });
    prepared.p.store(i, j, round_block<Element>(p));
    minus_a[n] =
        make_block([&](int e) { return x.key_key[n].value[e] * decay.value[e] * key_weight(e); });
  }

  // Invert the two diagonal blocks, then form the inverse's lower left block from them.
  const auto times = [](const Accumulator& left, const Accumulator& right) {
    return ptx::mma<Half>(round_block<Half>(left),
                          ptx::transpose_matrices(round_block<Half>(right)));
  };
  const Accumulator upper = invert_diagonal_block(minus_a[0]);
  const Accumulator lower = invert_diagonal_block(minus_a[2]);
  const Accumulator corner = times(times(lower, minus_a[1]), upper);
  if constexpr (kGains) {
    prepared.m.store(0, 0, round_block<Element>(upper));
    prepared.m.store(1, 0, round_block<Element>(corner));
    prepared.m.store(1, 1, round_block<Element>(lower));
    using common::largest_in_lane;
    write_bounds(
        prepared, x, beta, c, last,
        fmaxf(fmaxf(largest_in_lane(upper), largest_in_lane(corner)), largest_in_lane(lower)));
    return;
  }
  const common::ColumnValues early_beta = by_column(beta, 0);
  prepared.m.store(0, 0, round_block<Element>(scale_columns(upper, early_beta)));
  prepared.m.store(1, 0, round_block<Element>(scale_columns(corner, early_beta)));
  prepared.m.store(1, 1, round_block<Element>(scale_columns(lower, by_column(beta, 1))));
}

template <class Config>
DEVICE void run(const Call<Config>& call, const PreparedChunks& chunks) {
  const u32 task = blockIdx.x * kWarps + common::warp();
  const int key_head = task % call.key_heads, index = task / call.key_heads;
  if (index >= chunks.chunk_index.count) return;
  const int group = call.value_heads / call.key_heads;
  const int head_step = call.cyclic_heads ? call.key_heads : 1;
  const int first_head = call.cyclic_heads ? key_head : key_head * group;
  Job<Config, Config::kValueSize> job(call, chunks.chunk_index.sequence_at(call, index), first_head,
                                      0);
  const int chunk = index - chunks.chunk_index.first_of(call, job.sequence);
  if (u32(chunk) >= u32(ceil_div(job.length, kChunk))) return;

  // Each head's gates are loaded one step ahead, to hide the latency. Past the end they are zero.
  const int first = chunk * kChunk, token = first + lane();
  float gate = job.g().load_padded(token, job.length);
  float beta = job.beta().load_padded(token, job.length);
  const Products<Config> products(job.q().from(first), job.k().from(first), job.length - first);
  for (int heads_left = group; heads_left > 0; --heads_left) {
    PreparedChunk& prepared = chunks.data[i64(index) * call.value_heads + job.head];
    job.head += heads_left > 1 ? head_step : 0;
    const float next_gate = job.g().load_padded(token, job.length);
    const float next_beta = job.beta().load_padded(token, job.length);
    write_chunk(prepared, products, gate, beta);
    gate = next_gate;
    beta = next_beta;
  }
}

}  // namespace gdn::sm80::prepare
