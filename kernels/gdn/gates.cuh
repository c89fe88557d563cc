// Computes the gates from their logits, one element a thread, in float32:
//
//     g = -exp(a_log) softplus(a + dt_bias)          beta = sigmoid(b)
//
// The decoding step calls the same functions, and so gets the same bits.
#pragma once

#include "common/any_float.cuh"
#include "common/flat.cuh"
#include "ptx/math.cuh"
#include "ptx/pdl.cuh"

namespace gdn::gates {

constexpr int kThreads = 256;

struct Weights {
  common::AnyFloats a_log, dt_bias;  // [head]
};

// Maps the logit a to the gate g, with one head's weights.
struct Decay {
  float rate, bias;

  DEVICE static Decay of(const Weights& weights, int head) {
    return {expf(weights.a_log.load(head)), weights.dt_bias.load(head)};
  }

  DEVICE float operator()(float a) const {
    const float x = a + bias;
    return ptx::multiply(-rate, (x < 0.f ? 0.f : x) + log1pf(expf(-fabsf(x))));
  }
};

DEVICE float beta(float b) { return ptx::divide(1.f, 1.f + expf(-b)); }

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
  call.beta[index] = beta(b);
}

}  // namespace gdn::gates
