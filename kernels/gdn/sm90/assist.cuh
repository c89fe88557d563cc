// The two warps of chunk_mma that assist a team's warpgroup: one inverts the diagonal blocks, and
// one reads the gates and makes the scan's factors. Between them they find the queries' norms.
#pragma once

#include "gdn/sm90/shared.cuh"
#include "ptx/math.cuh"

namespace gdn::sm90 {

template <class Config>
constexpr bool kMeasuresQueries = Config::kNormalize && kReadsQueries<Config>;

// A lane takes one row of this half of the chunk, while the warpgroup waits for its product.
template <class Config>
DEVICE void measure_queries(const Call<Config>& call, Shared<Config>& shared, u32 item, int half) {
  if constexpr (kMeasuresQueries<Config>) {
    Desk& desk = shared.desk(item % kTeams);
    Stage& stage = shared.stage(item);
    const int t = 32 * half + lane();
    float sums[4] = {};
    shared.keys_loaded.wait(item);
#pragma unroll 2
    for (int p = 0; p < 8; ++p) {
      const Tile::Piece pieces[2] = {stage.q.piece(t, p), stage.q_right.piece(t, p)};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const u32 pair = pieces[i / 8].at[i / 2 % 4];
        const float x = common::widen_from_pair<typename Config::Element>(pair, i % 2);
        sums[i % 4] = fmaf(x, x, sums[i % 4]);
      }
    }
    const float squares = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    desk.norms_of(item).query_scale[t] = query_scale_of(call) * row_scale(squares);
    arrive_as_warp(desk.queries_measured[item / kTeams]);
  }
}

template <class Config>
DEVICE void invert_blocks(const Jobs<Config>& jobs, Shared<Config>& shared, int team) {
  Desk& desk = shared.desk(team);
  each_own_chunk(jobs, team, [&](const Job<Config>&, int, u32 item) {
    measure_queries(jobs.call, shared, item, 0);
    desk.n_stored.wait(item / kTeams);
    invert_diagonal(shared.stage(item).t, desk.diagonal);
    ptx::fence_async_proxy();  // for the warpgroup's stores too
    arrive_as_warp(desk.inverted[0]);
  });
}

// Lane l has tokens 2l and 2l + 1. Those past the end get g = 0 and beta = 0.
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

  DEVICE void store(Desk& desk) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      desk.log2_decay[2 * lane() + i] = log2_decay[i];
      desk.beta[2 * lane() + i] = beta[i];
    }
  }

  // Once the chunk's N is stored, since its stage is then free and the keys' norms are known.
  template <class Config>
  DEVICE void store_factors(const Call<Config>& call, Shared<Config>& shared, u32 item) const {
    constexpr bool kReverse = Config::kPass == Pass::kReverse;
    Desk& desk = shared.desk(item % kTeams);
    Norms& norms = desk.norms_of(item);
    Factors& factors = shared.factors_of(item);
    if constexpr (kMeasuresQueries<Config>) desk.queries_measured.wait(item / kTeams);
    const float last = __shfl_sync(common::kAllLanes, log2_decay[1], 31);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int t = 2 * lane() + i;
      const float from_start = ptx::exp2(log2_decay[i]), to_end = ptx::exp2(last - log2_decay[i]);
      const float key_scale = Config::kNormalize ? norms.key_scale[t] : 1.f;
      factors.recall[t] = (kReverse ? to_end : from_start) * key_scale;
      factors.write[t] = (kReverse ? -from_start : to_end) * key_scale * beta[i];
      factors.query[t] =
          from_start * (kMeasuresQueries<Config> ? norms.query_scale[t] : query_scale_of(call));
      if (t == kChunk - 1) factors.whole_chunk = from_start;
    }
    arrive_as_warp(desk.t_stored[item / kTeams]);
  }
};

// These loads may take half a turn, and a proxy fence would wait for them. So this warp has none.
template <class Config>
DEVICE void load_gates(const Jobs<Config>& jobs, Shared<Config>& shared, int team) {
  Desk& desk = shared.desk(team);
  Gates previous = {};
  u32 item = team;
  const auto hand_over = [&](bool is_finished, auto store) {
    if (item >= kTeams) measure_queries(jobs.call, shared, item - kTeams, 1);
    desk.n_stored.wait_for_predecessor(item / kTeams);
    store();
    if (lane() == 0) desk.is_finished = is_finished;
    arrive_as_warp(desk.gates_loaded[0]);
    if (item >= kTeams) previous.store_factors(jobs.call, shared, item - kTeams);
  };
  each_own_chunk(jobs, team, [&](const Job<Config>& job, int step, u32) {
    const Gates gates(job, step);
    hand_over(false, [&] { gates.store(desk); });
    previous = gates;
    item += kTeams;
  });
  hand_over(true, [] {});
}

}  // namespace gdn::sm90
