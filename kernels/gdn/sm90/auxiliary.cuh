// The auxiliary warps of a producer group in chunk_mma. The invert warp inverts T's diagonal
// blocks, and the gates warp loads the gates and computes the scan's factors. If the queries' norms
// are needed, two measuring warps find them.
#pragma once

#include "gdn/sm90/shared.cuh"
#include "ptx/math.cuh"

namespace gdn::sm90 {

template <class Config>
constexpr bool kNormalizesQueries = Config::kNormalize && kReadsQueries<Config>;

// The squared length of query t.
template <class Element>
DEVICE float sum_query_squares(Stage& stage, int t) {
  float sums[4] = {};
#pragma unroll 2
  for (int p = 0; p < 8; ++p) {
    const Tile::Vector vectors[2] = {stage.q.vector(t, p), stage.q_right.vector(t, p)};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float x = common::widen_from_pair<Element>(vectors[i / 8].at[i / 2 % 4], i % 2);
      sums[i % 4] = fmaf(x, x, sums[i % 4]);
    }
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Each lane finds the norm of one query in this half of the chunk, while the preparing warpgroup
// waits for its wgmma. In a lead-in it only keeps the barrier's phases in step.
template <class Config>
DEVICE void measure_queries(const Jobs<Config>& jobs, Shared<Config>& shared, int group, int half) {
  ProducerShared& producer = shared.producer;
  each_own_chunk(jobs, group, [&](const Job<Config>& job, int step, u32 item) {
    const int t = 32 * half + lane();
    shared.keys_full.wait(item);
    if (!job.leads_in(step)) {
      const float squares = sum_query_squares<typename Config::Element>(shared.stage(item), t);
      producer.norms_of(item).query_scale[t] =
          Config::kNormalize ? query_scale_of(jobs.call) * row_scale(squares) : squares;
    }
    arrive_as_warp(producer.query_norms_full[item / kProducerGroups]);
  });
}

template <class Config>
DEVICE void invert_blocks(const Jobs<Config>& jobs, Shared<Config>& shared, int group) {
  ProducerShared& producer = shared.producer;
  each_own_chunk(jobs, group, [&](const Job<Config>&, int, u32 item) {
    producer.n_full.wait(item / kProducerGroups);
    invert_diagonal(shared.stage(item).t, producer.diagonal);
    // The fence also covers the preparing warpgroup's stores of N, which its wgmma reads next.
    ptx::fence_async_proxy();
    arrive_as_warp(producer.diagonal_full[0]);
  });
}

// A chunk's gates. Lane l holds tokens 2l and 2l + 1; those past the end get g = 0 and beta = 0.
struct Gates {
  float log2_decay[2], beta[2];

  Gates() = default;

  template <class Config>
  DEVICE Gates(const Job<Config>& job, int step) {
    const int token = job.chunk_at(step) * kChunk + 2 * lane();
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      steps[i] = clamped_log2(job.g().load_padded(token + i, job.length));
      beta[i] = job.beta().load_padded(token + i, job.length);
    }
    log2_decay[1] = common::running_sum(steps[0] + steps[1]);
    log2_decay[0] = log2_decay[1] - steps[1];
  }

  DEVICE void store(ProducerShared& producer) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      producer.log2_decay[2 * lane() + i] = log2_decay[i];
      producer.beta[2 * lane() + i] = beta[i];
    }
  }

  // Call this once the chunk's N is stored: its stage is then free, and the keys' norms are known.
  template <class Config>
  DEVICE void store_factors(const Call<Config>& call, Shared<Config>& shared, u32 item) const {
    constexpr bool kReverse = Config::kPass == Pass::kReverse;
    ProducerShared& producer = shared.producer;
    Norms& norms = producer.norms_of(item);
    Factors& factors = shared.factors_of(item);
    if constexpr (kMeasuresQueries<Config>) producer.query_norms_full.wait(item / kProducerGroups);
    const float last = __shfl_sync(common::kAllLanes, log2_decay[1], 31);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int t = 2 * lane() + i;
      const float from_start = ptx::exp2(log2_decay[i]), to_end = ptx::exp2(last - log2_decay[i]);
      const float key_scale = Config::kNormalize ? norms.key_scale[t] : 1.f;
      factors.recall[t] = (kReverse ? to_end : from_start) * key_scale;
      factors.write[t] = (kReverse ? -from_start : to_end) * key_scale * beta[i];
      factors.query[t] =
          from_start * (kNormalizesQueries<Config> ? norms.query_scale[t] : query_scale_of(call));
      if (t == kChunk - 1) factors.chunk_decay = from_start;
    }
    if constexpr (kHasGains<Config>)
      store_bounds(call, norms, last, shared.factors_of(item).bounds);
    arrive_as_warp(producer.t_full[item / kProducerGroups]);
  }

 private:
  // The coefficients of gdn/gains.cuh. `last` is c_last.
  template <class Config>
  DEVICE void store_bounds(const Call<Config>& call, Norms& norms, float last,
                           Bounds& bounds) const {
    constexpr bool kReverse = Config::kPass == Pass::kReverse, kNormalize = Config::kNormalize;
    TokenSizes tokens[2];
    float query_scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float key = norms.key_scale[2 * lane() + i];
      const float query = kReverse ? norms.query_scale[2 * lane() + i] : 0.f;
      TokenSizes& x = tokens[i];
      x.beta = beta[i];
      x.key_length = kNormalize ? 1.f : length_of(key);
      x.key_scale = kNormalize ? key : 1.f;
      query_scales[i] = kNormalize ? query * (1.f / kPGain<Config>) : 1.f;
      x.kept = ptx::exp2(kReverse ? log2_decay[i] : last - log2_decay[i]);
      x.added =
          kReverse ? call.scale * (kNormalize ? 1.f : length_of(query)) : x.beta * x.key_length;
      x.operand = kReverse ? call.scale * query_scales[i] : x.beta * x.key_scale;
    }
    const Bound next_state = bound_next_state<Config>(tokens, ptx::exp2(last));

    const auto most = [](float x, float y) { return max_lanes(fmaxf(fabsf(x), fabsf(y))); };
    const TokenSizes &even = tokens[0], &odd = tokens[1];
    // Every token sees the state through the first token's decay, so lane 0 has the bound.
    const float first_decay = kReverse ? 1.f : ptx::exp2(log2_decay[0]);
    Bound errors = {bound_recall<Config>(first_decay), 0.f};
    if constexpr (Config::kPass != Pass::kOutput) {
      const float longest_key = kNormalize ? 1.f : most(even.key_length, odd.key_length);
      errors = {kColumnLength<Config> * first_decay * longest_key,
                kChunk * longest_key * most(even.added, odd.added) + !kReverse};
    }
    if (lane() == 0) bounds.next_state = next_state, bounds.errors = errors;

    if constexpr (kReverse) {
      const float inverse_p_gain = kNormalize ? 1.f : inverse_of_power(norms.p_gain());
      const LargestScalars scalars = {
          most(even.key_scale, odd.key_scale), most(query_scales[0], query_scales[1]),
          most(beta[0], beta[1]), inverse_p_gain * remaining_scale_of(call)};
      if (lane() == 0) bounds.scalars = scalars;
    }
  }
};

// The gates warp. Its global loads may take half as long as the group spends on a chunk, and a
// proxy fence would wait for them, so this warp issues no fence.
template <class Config>
DEVICE void load_gates(const Jobs<Config>& jobs, Shared<Config>& shared, int group) {
  ProducerShared& producer = shared.producer;
  Gates previous = {};
  u32 item = group;
  // Hands over the gates of `item`. Afterwards it computes the factors of the group's previous
  // chunk.
  const auto hand_over = [&](bool is_finished, auto store) {
    producer.n_full.wait_for_predecessor(item / kProducerGroups);
    store();
    if (lane() == 0) producer.is_finished = is_finished;
    arrive_as_warp(producer.gates_full[0]);
    if (item >= kProducerGroups) previous.store_factors(jobs.call, shared, item - kProducerGroups);
  };
  each_own_chunk(jobs, group, [&](const Job<Config>& job, int step, u32) {
    const Gates gates(job, step);
    hand_over(false, [&] { gates.store(producer); });
    previous = gates;
    item += kProducerGroups;
  });
  hand_over(true, [] {});
}

}  // namespace gdn::sm90
