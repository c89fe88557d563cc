// The double-buffered pipeline of token_fast and chunk_fma. Four producer warps stay one run of
// Config::kRunTokens tokens ahead of the four consumer warps, which hold the state.
//
// The producers deal with strides, element types, normalisation and the sequence's ragged end, so
// the consumers see only dense float32. All warps meet at barrier 1 once a run, which hands the
// full buffer to the consumers and the empty one back to the producers.
#pragma once

#include "gdn/state_patch.cuh"
#include "ptx/barrier.cuh"

namespace gdn {

constexpr int kProducerWarps = 4;
constexpr int kStagedThreads = 32 * (kConsumerWarps + kProducerWarps);

template <class Config, bool = Config::kByChannel>
struct RowDecays {};
template <class Config>
struct RowDecays<Config, true> {
  common::Quad row_decays[Config::kRunTokens][StatePatch<Config>::kPaddedKeySize / 4];
};

// One run of tokens in shared memory. Tokens past the sequence's end repeat the last one with g = 0
// and beta = 0, which leaves the state unchanged.
template <class Config>
struct StagedRun : RowDecays<Config> {
  using Patch = StatePatch<Config>;
  static constexpr int kTokens = Config::kRunTokens;
  static constexpr int kRowQuads = Patch::kPaddedKeySize / 4;

  // A quad of padding puts the same channel of neighbouring tokens in different banks.
  common::Quad k[kTokens][kRowQuads + 1], q[kTokens][kRowQuads + 1];
  float v[kTokens][Patch::kBlockColumns];
  float g[kTokens], decay[kTokens], beta[kTokens];

  // Each producer warp loads its share of the run's tokens.
  DEVICE void load(const typename Patch::Job& job, int first_token, int producer) {
    constexpr int kEach = kTokens / kProducerWarps;
    constexpr int kKeyLoads = Patch::kPaddedKeySize / 32, kValueLoads = Patch::kBlockColumns / 32;
    // All loads are issued before the first is used, so a run costs only one memory latency.
    float keys[kEach][kKeyLoads], queries[kEach][kKeyLoads], values[kEach][kValueLoads];
    float gates[kEach][kKeyLoads];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int token = min(first_token + producer * kEach + i, job.length - 1);
      fetch<Config::kKeySize, Patch::kPaddedKeySize>(keys[i], job.k()[token], 0);
      fetch<Config::kKeySize, Patch::kPaddedKeySize>(queries[i], job.q()[token], 0);
      fetch<Config::kValueSize, Patch::Job::kValueReach>(values[i], job.v()[token],
                                                         job.first_column);
      if constexpr (Config::kByChannel)
        fetch<Config::kKeySize, Patch::kPaddedKeySize>(gates[i], job.g()[token], 0);
    }
    if (lane() < kEach) {
      const int t = producer * kEach + lane();
      float gate = 0.f;
      if constexpr (!Config::kByChannel) gate = job.g().load_padded(first_token + t, job.length);
      beta[t] = job.beta().load_padded(first_token + t, job.length);
      g[t] = gate;
      decay[t] = expf(gate);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int t = producer * kEach + i;
      put(reinterpret_cast<float*>(k[t]), keys[i], row_scale(keys[i]));
      put(reinterpret_cast<float*>(q[t]), queries[i], row_scale(queries[i]));
      put(v[t], values[i], 1.f);
      if constexpr (Config::kByChannel) {
#pragma unroll
        for (float& x : gates[i]) x = first_token + t < job.length ? expf(x) : 1.f;
        put(reinterpret_cast<float*>(this->row_decays[t]), gates[i], 1.f);
      }
    }
  }

 private:
  template <int kSize, int kReach, int kLoads, class Row>
  DEVICE static void fetch(float (&x)[kLoads], Row row, int first) {
#pragma unroll
    for (int j = 0; j < kLoads; ++j)
      x[j] = row.template load_padded<kSize, kReach>(first + 32 * j + lane());
  }

  template <int kLoads>
  DEVICE static void put(float* row, const float (&x)[kLoads], float factor) {
#pragma unroll
    for (int j = 0; j < kLoads; ++j) row[32 * j + lane()] = x[j] * factor;
  }

  template <int kLoads>
  DEVICE static float row_scale(const float (&x)[kLoads]) {
    if constexpr (Config::kNormalize) {
      float squares = 0.f;
#pragma unroll
      for (int j = 0; j < kLoads; ++j) squares = fmaf(x[j], x[j], squares);
      return inverse_norm(common::sum_lanes(squares));
    } else {
      return 1.f;
    }
  }
};

// Calls produce(buffer, first_token, producer) in the producer warps and, one run later,
// consume(buffer, first_token, patch) in the consumer warps.
template <class Config, class Buffer, class Produce, class Consume>
DEVICE void run_staged(const typename StatePatch<Config>::Job& job, Buffer (&buffers)[2],
                       Produce produce, Consume consume) {
  const int runs = common::ceil_div(job.length, Config::kRunTokens);
  const int warp = common::warp();
  if (warp >= kConsumerWarps) {
    for (int run = 0; run < runs; ++run) {
      produce(buffers[run % 2], run * Config::kRunTokens, warp - kConsumerWarps);
      ptx::sync_threads<1, kStagedThreads>();
    }
  } else {
    StatePatch<Config> patch(job);
    for (int run = 0; run < runs; ++run) {
      ptx::sync_threads<1, kStagedThreads>();
      consume(buffers[run % 2], run * Config::kRunTokens, patch);
    }
    patch.store(job);
  }
}

}  // namespace gdn
