// The arguments of log_step.cuh, and one channel of its convolution.
#pragma once

#include "gdn/layer/activation.cuh"
#include "gdn/layer/gates.cuh"
#include "gdn/pool/log.cuh"

namespace gdn::log_step {

using namespace logged;

template <class Config>
struct Call {
  View<const typename Config::Element, 3> x;  // [row, token, channel]
  View<const typename Config::A, Config::kByChannel ? 4 : 3> a;
  View<const typename Config::B, 3> b;        // [row, token, head]
  View<const typename Config::Element, 4> z;  // [row, token, head, channel]
  View<typename Config::Element, 4> out;
  View<const typename Config::Weight, 2> weight;  // [channel, tap]
  common::AnyFloats bias, gamma;                  // the bias may be null
  gates::Weights gates;
  View<Record<Config>, 1> pool;
  Slots slots;
  int tokens;
  int early_blocks;  // so many may start before the previous kernel has ended
  int silu;
  float eps;
};

// The kernel for kTokens serves steps of more than half as many. It computes the missing tokens
// from the first one's inputs, and stores nothing of them.
template <int kTokens>
DEVICE bool is_given(int t, int tokens) {
  return t <= kTokens / 2 || t < tokens;
}

template <class Element, int kTokens>
DEVICE void load_tokens(Element (&x)[kTokens], View<const Element, 1> source, int tokens) {
#pragma unroll
  for (int t = 0; t < kTokens; ++t) x[t] = source[is_given<kTokens>(t, tokens) ? t : 0];
}

// One channel of the convolution. Its loads stay in flight until an output is asked for.
template <class Config>
struct Channel {
  static constexpr int kTaps = Config::kTaps, kTokens = Config::kTokens;
  int index;
  typename Config::Weight weights[kTaps];
  typename Config::Element x[kTokens];
  common::AnyFloats::Fetched bias;
  float earlier[kTaps];

  DEVICE Channel(const Call<Config>& call, int index) : index(index) {
    load_tokens(x, call.x[Shape<Config>::entry()].head(index), call.tokens);
#pragma unroll
    for (int j = 0; j < kTaps; ++j) weights[j] = call.weight[index][j];
    bias = call.bias.fetch(index);
  }

  DEVICE void load_history(const Slot<Config>& slot, const Position& position) {
#pragma unroll
    for (int j = 0; j < kTaps - 1; ++j) earlier[j] = slot.earlier_input(position, j, index);
  }

  DEVICE float output(int t) const {
    float sum = bias.widened();
#pragma unroll
    for (int j = 0; j < kTaps; ++j) {
      const int own = t + j - (kTaps - 1);
      sum = fmaf(widen(weights[j]), own < 0 ? earlier[t + j] : widen(x[own]), sum);
    }
    return activation<true>(sum);
  }

  DEVICE void record(const Slot<Config>& slot, const Position& position, int tokens) const {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const int place = wrapped(position.history_end + t, slot.kHistoryRing);
      ptx::store_if(is_given<kTokens>(t, tokens), slot.record.history[place][index], widen(x[t]));
    }
  }
};

}  // namespace gdn::log_step
