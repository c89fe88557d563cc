// Computes the gates from their logits, one element a thread, in float32. With x = a + dt_bias:
//
//     g = -exp(a_log) softplus(x)    or    g = lower_bound sigmoid(exp(a_log) x)
//     beta = beta_scale sigmoid(b)
//
// The layer and the decoding step call the same functions, and so get the same bits.
#pragma once

#include "common/any_float.cuh"
#include "common/flat.cuh"
#include "ptx/math.cuh"
#include "ptx/pdl.cuh"

namespace gdn::gates {

constexpr int kThreads = 256;

// The gradient of g has a factor e^g. Below this, that factor leaves float32's range. What the
// rule gives then is rounding error, which the gradient of a_log would multiply by g.
constexpr float kReset = -80.f;

DEVICE float sigmoid(float x) { return ptx::divide(1.f, 1.f + expf(-x)); }

// It has no 1 - sigmoid(x), which would lose its digits where x is large.
DEVICE float sigmoid_derivative(float x) {
  const float small = expf(-fabsf(x));
  return __fdividef(small, (1.f + small) * (1.f + small));
}

struct Weights {
  common::AnyFloats a_log, dt_bias;  // [head]; with a decay by channel, dt_bias is [head, channel]
  int bounded;
  float lower_bound, beta_scale;

  DEVICE float beta(float b) const { return ptx::multiply(beta_scale, sigmoid(b)); }
  DEVICE float beta_derivative(float b) const { return beta_scale * sigmoid_derivative(b); }
};

// Maps the logit a to the gate g, with the weights of one head or channel.
struct Decay {
  float rate, bias;
  bool bounded;
  float lower_bound;

  struct Differentiated {
    float g, by_a, by_a_log;
  };

  // A kernel with other loads to start can fetch the weights first, and make the Decay later.
  struct Fetched {
    common::AnyFloats::Fetched a_log, dt_bias;
  };

  DEVICE static Fetched fetch(const Weights& weights, int head, int channel = 0) {
    return {weights.a_log.fetch(head), weights.dt_bias.fetch(head, channel)};
  }

  DEVICE static Decay of(const Weights& weights, const Fetched& own) {
    const float rate = expf(own.a_log.widened());
    return {rate, own.dt_bias.widened(), weights.bounded != 0, weights.lower_bound};
  }

  DEVICE static Decay of(const Weights& weights, int head, int channel = 0) {
    return of(weights, fetch(weights, head, channel));
  }

  DEVICE float operator()(float a) const {
    const float x = a + bias;
    if (bounded) return ptx::multiply(lower_bound, sigmoid(rate * x));
    return ptx::multiply(-rate, (x < 0.f ? 0.f : x) + log1pf(expf(-fabsf(x))));
  }

  DEVICE Differentiated with_derivatives(float a) const {
    const float x = a + bias, g = (*this)(a);
    if (!bounded) return {g, -rate * sigmoid(x), g};
    const float by_a = lower_bound * rate * sigmoid_derivative(rate * x);
    return {g, by_a, by_a * x};
  }

  // The gradient of a, and the token's term of a_log's.
  struct Gradients {
    float a, a_log;
  };

  DEVICE Gradients backward(float a, float grad_g) const {
    const auto [g, by_a, by_a_log] = with_derivatives(a);
    return {g < kReset ? 0.f : grad_g * by_a, g < kReset ? 0.f : grad_g * by_a_log};
  }
};

template <class Config>
struct Call {
  common::Flat<typename Config::A, Config::kDense> a;
  common::Flat<typename Config::B, Config::kDense> b;
  float *g, *beta;
  Weights weights;
  i64 heads;
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (index >= call.a.count) return;
  const float a = common::widen(call.a[index]), b = common::widen(call.b[index]);
  call.g[index] = Decay::of(call.weights, index % call.heads)(a);
  call.beta[index] = call.weights.beta(b);
}

}  // namespace gdn::gates
