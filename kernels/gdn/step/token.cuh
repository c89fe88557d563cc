// What a thread of step.cuh loads of a token.
#pragma once

#include "gdn/step/call.cuh"

namespace gdn::step {

// A token's inputs in their stored types. Widening them here would stall until the loads return.
template <class Config>
struct Token {
  using Rows = common::Packed<typename Config::Element, 4>;
  Rows q[Shape<Config>::kRowQuads], k[Shape<Config>::kRowQuads];
  typename Config::Element v;

  DEVICE Token(const Call<Config>& call, int batch, int t, int head, int key_head, int column) {
#pragma unroll
    for (int j = 0; j < Shape<Config>::kRowQuads; ++j) {
      const int first = Shape<Config>::first_row(j), size = Config::kKeySize;
      q[j] = Rows::template load<Config::kVectorizedKeys>(call.q[batch][t][key_head], first, size);
      k[j] = Rows::template load<Config::kVectorizedKeys>(call.k[batch][t][key_head], first, size);
    }
    v = call.v[batch][t][head][min(column, Config::kValueSize - 1)];
  }
};

// The gates of 32 tokens, one to a lane, so that their arithmetic is no part of each token's chain.
struct Gates {
  float decay, beta;

  DEVICE Gates of(int t) const {
    return {__shfl_sync(common::kAllLanes, decay, t % 32),
            __shfl_sync(common::kAllLanes, beta, t % 32)};
  }
};

// Their inputs, in their stored types.
template <class Config>
struct GateInputs {
  typename Config::Gate g;
  typename Config::Beta beta;
  gates::Decay::Fetched weights;

  DEVICE GateInputs(const Call<Config>& call, int batch, int first, int head) {
    const int t = min(first + lane(), call.tokens - 1);
    if constexpr (!Config::kByChannel) g = call.g[batch][t][head];
    beta = call.beta[batch][t][head];
    if constexpr (Config::kLogits && !Config::kByChannel)
      weights = gates::Decay::fetch(call.logits, head);
  }

  DEVICE Gates evaluated(const Call<Config>& call) const {
    if constexpr (Config::kByChannel)
      return {1.f, Config::kLogits ? call.logits.beta(widen(beta)) : widen(beta)};
    if constexpr (!Config::kLogits) return {expf(widen(g)), widen(beta)};
    return {expf(gates::Decay::of(call.logits, weights)(widen(g))), call.logits.beta(widen(beta))};
  }
};

// With kByChannel, a thread finds the decays of a row or two, and all share them.
template <class Config>
class RowGates {
  using S = Shape<Config>;
  static constexpr int kEach = ceil_div(S::kRows, S::kThreads);

  typename Config::Gate g[kEach];
  gates::Decay::Fetched weights[kEach];

 public:
  DEVICE RowGates(const Call<Config>& call, int batch, int t, int head) {
    if constexpr (Config::kByChannel) {
#pragma unroll
      for (int n = 0; n < kEach; ++n) {
        const int row = min(n * S::kThreads + int(threadIdx.x), Config::kKeySize - 1);
        g[n] = call.g[batch][t][head][row];
        if constexpr (Config::kLogits) weights[n] = gates::Decay::fetch(call.logits, head, row);
      }
    }
  }

  DEVICE void publish(const Call<Config>& call, Shared<Config>& shared) const {
    if constexpr (Config::kByChannel) {
#pragma unroll
      for (int n = 0; n < kEach; ++n) {
        float gate = widen(g[n]);
        if constexpr (Config::kLogits) gate = gates::Decay::of(call.logits, weights[n])(gate);
        if (const int row = n * S::kThreads + threadIdx.x; row < S::kRows)
          shared.decay[row] = expf(gate);
      }
    }
  }
};

}  // namespace gdn::step
