// The chunk form in float32 multiply-adds. With S the state before a chunk, and d(t, s) the decay
// from after token s to after token t:
//
//     delta_t = beta_t (v_t - d(t, -1) k_t^T S - sum_{s < t} d(t, s) (k_t . k_s) delta_s)
//     o_t     = scale (d(t, -1) q_t^T S + sum_{s <= t} d(t, s) (q_t . k_s) delta_s)
//     S       = d(last, -1) S + sum_s d(last, s) k_s (x) delta_s
//
// A block owns a slab of value columns of one head. A chunk is one run of staging.cuh, 8 or 16
// tokens: a longer one would add dot products and save only decays of the state.
//
//     warps 0-3   consumers   hold S (state_patch.cuh) and evaluate the formulas
//     warps 4-7   producers   stage the next chunk, then compute the weights of delta_s above
//
// All warps meet at barrier 1 once a chunk to swap buffers. The producers alone meet at barrier 2,
// between staging a chunk and reading it for the weights.
//
// Each d sums only the gates between its two tokens. They share a sign, so nothing cancels, and a
// reset costs the later tokens no accuracy. The deltas come from forward substitution, not from an
// inverse. Only the output is rounded below float32.
#pragma once

#include "gdn/staging.cuh"
#include "ptx/shared.cuh"

namespace gdn::chunk_fma {

constexpr int kThreads = kStagedThreads;

// After the sums over eight lanes, each lane computes either delta or the output for one column.
enum Side { kDelta, kOutput };

template <class Config>
struct Chunk {
  static constexpr int kTokens = Config::kRunTokens;
  StagedRun<Config> run;
  alignas(16) float weight[2][kTokens][kTokens];  // [side][s][t]: delta_s's share in token t
  float from_start[kTokens], to_end[kTokens];     // d(t, -1) and d(last, t)
};

template <class Config>
struct Shared {
  Chunk<Config> chunks[2];
  // Indexed [token][thread]. It holds k^T S and q^T S, and later the decayed deltas. Registers
  // would need unrolled loops over the tokens; this way they stay rolled and fit the instruction
  // cache.
  alignas(16) float exchange[Config::kRunTokens][32 * kConsumerWarps];
};

template <int kTokens>
DEVICE float decay_between(const float (&g)[kTokens], int after, int through) {
  float sum = 0.f;
#pragma unroll
  for (int t = 0; t < kTokens; ++t) sum += after < t && t <= through ? g[t] : 0.f;
  return expf(sum);
}

// Each producer thread computes the weights of one token t for two consecutive tokens s.
template <class Config>
DEVICE void compute_weights(Chunk<Config>& chunk, int thread) {
  constexpr int kTokens = Config::kRunTokens;
  const StagedRun<Config>& run = chunk.run;
  const int t = thread % kTokens, first_s = thread / kTokens * 2;
  if (first_s >= kTokens) return;

  float key_key[2] = {}, query_key[2] = {};
#pragma unroll 8
  for (int j = 0; j < StagedRun<Config>::kRowQuads; ++j) {
    const common::Quad k = run.k[t][j], q = run.q[t][j];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const common::Quad earlier = run.k[first_s + n][j];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        key_key[n] = fmaf(k.at[i], earlier.at[i], key_key[n]);
        query_key[n] = fmaf(q.at[i], earlier.at[i], query_key[n]);
      }
    }
  }
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int s = first_s + n;
    const float decay = decay_between(run.g, s, t);
    chunk.weight[kDelta][s][t] = s < t ? -run.beta[t] * decay * key_key[n] : 0.f;
    chunk.weight[kOutput][s][t] = s <= t ? decay * query_key[n] : 0.f;
  }
  if (first_s == 0) chunk.from_start[t] = decay_between(run.g, -1, t);
  if (first_s == 2) chunk.to_end[t] = decay_between(run.g, t, kTokens - 1);
}

template <class Config>
DEVICE void consume(const typename StatePatch<Config>::Job& job, const Chunk<Config>& chunk,
                    int first_token, StatePatch<Config>& patch) {
  using Patch = StatePatch<Config>;
  using Rows = typename Patch::Rows;
  using Columns = typename Patch::Columns;
  constexpr int kTokens = Config::kRunTokens, kColumns = Patch::kColumns;
  auto& exchange = ptx::shared_memory<Shared<Config>>().exchange;
  const StagedRun<Config>& run = chunk.run;
  const int side = lane() / kColumns % 2, column = Patch::first_column() + lane() % kColumns;

#pragma unroll 4
  for (int t = 0; t < kTokens; ++t) {
    const Columns by_key = patch.read(Rows(run.k[t])), by_query = patch.read(Rows(run.q[t]));
    float parts[2 * kColumns];
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      parts[c] = by_key.at[c];
      parts[kColumns + c] = by_query.at[c];
    }
    exchange[t][threadIdx.x] = common::sum_lanes_scattered<kRowLanes>(parts);
  }

  // Forward substitution: at step s the delta lane's result[s] is final, and both sides add its
  // share to their tokens from s on.
  float result[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    const float recalled = chunk.from_start[t] * exchange[t][threadIdx.x];
    result[t] = side == kDelta ? run.beta[t] * (run.v[t][column] - recalled) : recalled;
  }
  patch.scale(chunk.from_start[kTokens - 1]);
#pragma unroll
  for (int s = 0; s < kTokens; ++s) {
    const float delta = __shfl_sync(common::kAllLanes, result[s], lane() & ~kColumns);
#pragma unroll
    for (int t = s; t < kTokens; ++t) result[t] = fmaf(chunk.weight[side][s][t], delta, result[t]);
    exchange[s][threadIdx.x] = delta * chunk.to_end[s];
  }

  const bool writes =
      lane() % kRowLanes / kColumns == kOutput && job.has_column(job.first_column + column);
  const int real_tokens = writes ? job.length - first_token : 0;
  const auto out = job.out().from(first_token).head(job.first_column + column);
#pragma unroll
  for (int t = 0; t < kTokens; ++t) out.store_if(t < real_tokens, t, result[t] * job.call.scale);

  __syncwarp();
  const int first_of_group = threadIdx.x / kRowLanes * kRowLanes;
#pragma unroll 4
  for (int s = 0; s < kTokens; ++s) {
    patch.add(Rows(run.k[s]), *reinterpret_cast<const Columns*>(&exchange[s][first_of_group]));
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const typename StatePatch<Config>::Job job(call);
  run_staged<Config>(
      job, ptx::shared_memory<Shared<Config>>().chunks,
      [&](auto& chunk, int first_token, int producer) {
        chunk.run.load(job, first_token, producer);
        ptx::sync_threads<2, 32 * kProducerWarps>();
        compute_weights(chunk, 32 * producer + lane());
      },
      [&](auto& chunk, int first_token, auto& patch) { consume(job, chunk, first_token, patch); });
}

}  // namespace gdn::chunk_fma
