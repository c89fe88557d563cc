// The layer's gates (gates.cuh) and their gradients, for a decay by channel. These are as large as
// q, so they have launches of their own.
//
// A warp takes one head of one run of tokens. A lane takes a quad of channels through the run, and
// then one of its tokens for beta. There is no barrier.
#pragma once

#include "common/packed.cuh"
#include "gdn/layer/gates.cuh"
#include "gdn/layer/sequences.cuh"

namespace gdn::channel_gates {

using common::Quad;

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kInFlight = 4;  // tokens whose loads are issued together

// With Config::kVectorized, all of the arrays by channel hold aligned quads.
template <class Config>
struct Call {
  View<const typename Config::A, 4> a;  // [batch, token, head, channel]
  View<const typename Config::B, 3> b;
  // The forward pass writes these. The backward pass reads their gradients here.
  View<float, 4> g;
  View<float, 3> beta;
  // Only for the backward pass.
  View<typename Config::A, 4> grad_a;
  View<typename Config::B, 3> grad_b;
  View<float, 2> a_log_partials;    // [run, head]
  View<float, 3> dt_bias_partials;  // [run, head, channel]
  gates::Weights weights;
  Runs runs;
  int heads, channels;
};

template <class Config>
struct Job {
  const Call<Config>& call;
  const u32 task = blockIdx.x * kWarps + common::warp(), index = task / call.heads;
  const int head = task % call.heads;
  const Run run = call.runs[index];

  template <class Array>
  DEVICE auto tokens_of(const Array& array) const {
    return array[run.batch].head(head);
  }

  template <class Element>
  DEVICE auto load(View<Element, 4> array, int t, int first) const {
    using Value = Choose<kSame<Element, float>, float, typename Config::A>;
    const auto row = tokens_of(array)[t];
    return common::Packed<Value, 4>::template load<Config::kVectorized>({row.data, {row.stride[0]}},
                                                                        first, call.channels);
  }

  template <class Element>
  DEVICE void store(View<Element, 1> row, int first, const Quad& x) const {
    common::store_rounded(common::quads_of<Config::kVectorized>(row), first, call.channels, x);
  }

  // Takes the quad from channel `first` on. Returns its share of a_log's gradient.
  DEVICE float take_quad(int first) const {
    gates::Decay decays[4];
#pragma unroll
    for (int c = 0; c < 4; ++c)
      decays[c] = gates::Decay::of(call.weights, head, min(first + c, call.channels - 1));
    Quad grad_dt_bias = {};
    float grad_a_log = 0.f;
#pragma unroll 1
    for (int base = run.begin; base < run.end; base += kInFlight) {
      common::Packed<typename Config::A, 4> a[kInFlight];
      common::Packed<float, 4> grad_g[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        a[i] = load(call.a, min(base + i, run.end - 1), first);
        if constexpr (Config::kBackward)
          grad_g[i] = load(call.g, min(base + i, run.end - 1), first);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (base + i >= run.end) break;
        Quad found;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          if constexpr (Config::kBackward) {
            const auto gradients = decays[c].backward(a[i][c], grad_g[i][c]);
            grad_dt_bias.at[c] += found.at[c] = gradients.a;
            if (Config::kVectorized || first + c < call.channels) grad_a_log += gradients.a_log;
          } else {
            found.at[c] = decays[c](a[i][c]);
          }
        }
        if constexpr (Config::kBackward) store(tokens_of(call.grad_a)[base + i], first, found);
        if constexpr (!Config::kBackward) store(tokens_of(call.g)[base + i], first, found);
      }
    }
    if constexpr (Config::kBackward) store(call.dt_bias_partials[index][head], first, grad_dt_bias);
    return grad_a_log;
  }

  DEVICE void take_beta(int t) const {
    const float b = widen(tokens_of(call.b)[t]);
    float& beta = tokens_of(call.beta)[t];
    if constexpr (Config::kBackward) {
      tokens_of(call.grad_b)[t] =
          narrow<typename Config::B>(beta * call.weights.beta_derivative(b));
    } else {
      beta = call.weights.beta(b);
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Job<Config> job{call};
  if (job.index >= u32(call.runs.count)) return;
  float grad_a_log = 0.f;
#pragma unroll 1
  for (int first = 4 * lane(); first < call.channels; first += 4 * 32)
    grad_a_log += job.take_quad(first);
#pragma unroll 1
  for (int t = job.run.begin + lane(); t < job.run.end; t += 32) job.take_beta(t);
  if constexpr (Config::kBackward) {
    __syncwarp();
    grad_a_log = common::sum_lanes(grad_a_log);
    if (lane() == 0) call.a_log_partials[job.index][job.head] = grad_a_log;
  }
}

}  // namespace gdn::channel_gates
