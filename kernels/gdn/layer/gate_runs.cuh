// The layer's gates (gates.cuh) and their gradients. They are too small to repay a launch, so the
// convolution's kernels lend them their first blocks. A thread takes one head of one run of tokens.
#pragma once

#include "gdn/layer/gates.cuh"
#include "gdn/layer/sequences.cuh"

namespace gdn::gate_runs {

constexpr int kInFlight = 4;  // tokens whose loads are issued together

template <class Config>
struct Logits {
  View<const typename Config::A, 3> a;  // [batch, token, head]
  View<const typename Config::B, 3> b;
  gates::Weights weights;
  Runs runs;
  int heads, blocks;
};

template <class Config>
struct Forward {
  Logits<Config> logits;
  View<float, 3> g, beta;
};

template <class Config>
struct Backward {
  Logits<Config> logits;
  View<const float, 3> grad_g, grad_beta;
  View<typename Config::A, 3> grad_a;
  View<typename Config::B, 3> grad_b;
  View<float, 3> partials;  // [run, a_log or dt_bias, head]
};

template <class Config>
struct Job {
  u32 index;
  int head;
  Run run;
  gates::Decay decay;

  DEVICE explicit Job(const Logits<Config>& logits) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    index = thread / logits.heads, head = thread % logits.heads;
    run = logits.runs[index];
    decay = gates::Decay::of(logits.weights, head);
  }

  template <class Element>
  DEVICE View<Element, 1> tokens_of(View<Element, 3> array) const {
    return array[run.batch].head(head);
  }

  // Calls use(t, load(t)) for each token.
  template <class Load, class Use>
  DEVICE void each_token(Load load, Use use) const {
#pragma unroll 1
    for (int base = run.begin; base < run.end; base += kInFlight) {
      decltype(load(0)) loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = load(min(base + i, run.end - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (base + i < run.end) use(base + i, loaded[i]);
      }
    }
  }
};

template <class Config>
DEVICE void run(const Forward<Config>& call) {
  struct Token {
    float a, b;
  };
  const Job<Config> job(call.logits);
  const auto a = job.tokens_of(call.logits.a);
  const auto b = job.tokens_of(call.logits.b);
  job.each_token([&](int t) { return Token{widen(a[t]), widen(b[t])}; },
                 [&](int t, const Token& token) {
                   job.tokens_of(call.g)[t] = job.decay(token.a);
                   job.tokens_of(call.beta)[t] = call.logits.weights.beta(token.b);
                 });
}

template <class Config>
DEVICE void run(const Backward<Config>& call) {
  struct Token {
    float a, b, grad_g, grad_beta;
  };
  const Job<Config> job(call.logits);
  const auto load = [&](int t) {
    const auto at = [&](auto array) { return widen(job.tokens_of(array)[t]); };
    return Token{at(call.logits.a), at(call.logits.b), at(call.grad_g), at(call.grad_beta)};
  };
  float grad_a_log = 0.f, grad_dt_bias = 0.f;
  job.each_token(load, [&](int t, const Token& token) {
    const auto [grad_a, a_log_term] = job.decay.backward(token.a, token.grad_g);
    const float by_b = call.logits.weights.beta_derivative(token.b);
    job.tokens_of(call.grad_a)[t] = narrow<typename Config::A>(grad_a);
    job.tokens_of(call.grad_b)[t] = narrow<typename Config::B>(token.grad_beta * by_b);
    grad_dt_bias += grad_a;
    grad_a_log += a_log_term;
  });
  if (job.index >= u32(call.logits.runs.count)) return;
  call.partials[job.index][0][job.head] = grad_a_log;
  call.partials[job.index][1][job.head] = grad_dt_bias;
}

}  // namespace gdn::gate_runs
