// The convolution's gradients at the two ends of each sequence, after conv_backward.cuh.
//
// The incoming history's gradient comes from the first kTaps - 1 tokens. The outgoing history is
// the last kTaps - 1 inputs, so its gradient is added to theirs: to that of x or, in a short
// sequence, to that of the incoming history. A block takes some rows of one sequence.
#pragma once

#include "gdn/layer/conv_gradients.cuh"
#include "ptx/pdl.cuh"

namespace gdn::conv_history_backward {

template <class Config>
struct Call {
  conv::Inputs<Config> inputs;
  View<const typename Config::Element, 3> grad_out;
  View<typename Config::Element, 3> grad_x;
  // [sequence, channel, token]; either may be null
  View<const typename Config::GradNewHistory, 3> grad_new_history;
  View<typename Config::History, 3> grad_history;
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Window = conv::GradientWindow<Config>;
  constexpr int kLength = Config::kTaps - 1;
  Window window(call.inputs, blockIdx.x % call.inputs.blocks_across);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int index = blockIdx.x / call.inputs.blocks_across;
  const Sequence sequence = call.inputs.sequences[index];
  const auto x = sequence.of(call.inputs.x);
  const auto passed_on = [&](int c, int entry) {
    const bool given = call.grad_new_history.data && entry >= 0;
    return given ? widen(call.grad_new_history[index][window.clamped(c)][entry]) : 0.f;
  };

  window.load_weights(call.inputs);
  window.start(call.inputs, index, x, 0);
#pragma unroll 1
  for (int t = 0; t < kLength && call.grad_history.data; ++t) {
    const auto token = window.load(x[t], t < sequence.length);
    const auto grad_out = window.load(sequence.of(call.grad_out)[t], t < sequence.length);
    if (window.warp_normalized) {
      window.template push<true>(token, grad_out, call.inputs.eps);
    } else {
      window.template push<false>(token, grad_out, call.inputs.eps);
    }
#pragma unroll
    for (int c = 0; c < Window::kCount; ++c) {
      const float sum = window.grad_inputs[0][c] + passed_on(c, t - sequence.length);
      call.grad_history[index][window.clamped(c)].store_if(window.exists(c), t, sum);
    }
  }

#pragma unroll 1
  for (int t = max(0, sequence.length - kLength); t < sequence.length; ++t) {
    const auto row = sequence.of(call.grad_x)[t];
#pragma unroll
    for (int c = 0; c < Window::kCount; ++c) {
      if (!call.grad_new_history.data || !window.exists(c)) continue;
      auto& grad = row[window.channel(c)];
      grad = narrow<typename Config::Element>(widen(grad) +
                                              passed_on(c, t - sequence.length + kLength));
    }
  }
}

}  // namespace gdn::conv_history_backward
