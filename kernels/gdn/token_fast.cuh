// The token loop of call.cuh, arranged so that a warp issues a multiply-add nearly every cycle.
//
// A block owns a slab of value columns of one head. Warps 0-3 are consumers and hold the state
// (state_patch.cuh). Warps 4-7 are producers and stage the tokens; staging.cuh has their barrier.
//
// The only serial chain is k^T S, its sum over eight lanes, and the update. The decay and the
// previous token's output do not depend on that sum, so they run while its shuffles are in flight.
// A decay by channel has to come before the sum. All arithmetic is float32.
#pragma once

#include "gdn/staging.cuh"
#include "ptx/shared.cuh"

namespace gdn::token_fast {

constexpr int kThreads = kStagedThreads;

template <class Config>
struct Shared {
  StagedRun<Config> runs[2];
};

template <class Config>
DEVICE void consume(const typename StatePatch<Config>::Job& job, const StagedRun<Config>& run,
                    int first_token, StatePatch<Config>& patch) {
  using Patch = StatePatch<Config>;
  using Columns = typename Patch::Columns;
  const int column = job.first_column + Patch::first_column() + lane() % kRowLanes;
  const bool writes = lane() % kRowLanes < Patch::kColumns && job.has_column(column);
  const auto out = job.out().from(first_token).head(column);
  const int real_tokens = writes ? job.length - first_token : 0;

  typename Patch::Rows k(run.k[0]);
  Columns recalled = patch.read(k);
#pragma unroll 4
  for (int t = 0; t < Config::kRunTokens; ++t) {
    const Columns v = *reinterpret_cast<const Columns*>(&run.v[t][Patch::first_column()]);
    const float decay = Config::kByChannel ? 1.f : run.decay[t];
    if constexpr (Config::kByChannel) {
      patch.scale(typename Patch::Rows(run.row_decays[t]));
      recalled = patch.read(k);
    }
    Columns delta;
#pragma unroll
    for (int c = 0; c < Patch::kColumns; ++c) {
      const float sum = common::sum_lanes<kRowLanes>(recalled.at[c]);
      delta.at[c] = run.beta[t] * fmaf(-decay, sum, v.at[c]);
    }
    if constexpr (!Config::kByChannel) patch.scale(decay);
    patch.add(k, delta);

    // After the run's last token this read is wasted, which is cheaper than a branch.
    k = typename Patch::Rows(run.k[(t + 1) % Config::kRunTokens]);
    recalled = patch.read(k);
    const Columns parts = patch.read(typename Patch::Rows(run.q[t]));
    const float output = common::sum_lanes_scattered<kRowLanes>(parts.at) * job.call.scale;
    out.store_if(t < real_tokens, t, output);
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const typename StatePatch<Config>::Job job(call);
  run_staged<Config>(
      job, ptx::shared_memory<Shared<Config>>().runs,
      [&](auto& run, int first_token, int producer) { run.load(job, first_token, producer); },
      [&](auto& run, int first_token, auto& patch) { consume(job, run, first_token, patch); });
}

}  // namespace gdn::token_fast
