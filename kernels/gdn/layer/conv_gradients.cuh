// The convolution's gradients, token by token. With d the gradient of conv_window.cuh's p:
//
//     grad x[t - (kTaps - 1) + j] += weight[j] d[t]        grad weight[j] += d[t] x[t - (kTaps - 1)
//     + j]
//
// The tokens go by in their order, as in the forward pass, which is recomputed from x. An input's
// gradient is complete when it leaves the window, and its bits do not depend on where a run began.
#pragma once

#include "gdn/layer/conv_window.cuh"

namespace gdn::conv {

template <class Config>
struct GradientWindow : Window<Config> {
  static constexpr int kTaps = Config::kTaps, kCount = Window<Config>::kCount;
  using Token = typename Window<Config>::Token;
  using Window<Config>::Window;

  float grad_sum[kCount];            // d of the last token pushed
  float grad_inputs[kTaps][kCount];  // so far; only the oldest is complete

  template <class Rows>
  DEVICE void start(const Inputs<Config>& call, int sequence, Rows x, int next) {
    Window<Config>::start(call, sequence, x, next);
#pragma unroll
    for (int i = 0; i < kTaps * kCount; ++i) grad_inputs[i / kCount][i % kCount] = 0.f;
  }

  // Takes a token and its output's gradient. kNorm is `warp_normalized`.
  template <bool kNorm>
  DEVICE void push(const Token& x, const Token& grad_out, float eps) {
    Window<Config>::push(x);
    float y[kCount], grad_y[kCount], derivative[kCount];
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float p = this->sum(c);
      const Activated<true> silu(p);
      y[c] = Config::kSilu ? silu.value : p;
      derivative[c] = Config::kSilu ? silu.derivative : 1.f;
      grad_y[c] = grad_out[c];
    }
    if constexpr (kNorm) through_norm(y, grad_y, eps);
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      grad_sum[c] = grad_y[c] * derivative[c];
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        const float earlier = j + 1 < kTaps ? grad_inputs[min(j + 1, kTaps - 1)][c] : 0.f;
        grad_inputs[j][c] = fmaf(this->weights[j][c], grad_sum[c], earlier);
      }
    }
  }

 private:
  // From the gradient of y / |y| to that of y.
  DEVICE void through_norm(const float (&y)[kCount], float (&grad)[kCount], float eps) const {
    const float inverse_norm = rsqrtf(this->dot(y, y) + eps);
    const float along = this->dot(y, grad) * inverse_norm * inverse_norm;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      if (Config::kRowLanes == 32 || this->normalized)
        grad[c] = inverse_norm * fmaf(-along, y[c], grad[c]);
    }
  }
};

}  // namespace gdn::conv
