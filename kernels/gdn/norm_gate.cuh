// The gated RMS norm that ends the packed layer. With o = scale * raw, and a sigmoid or SiLU gate:
//
//     y = o rsqrt(mean(o^2) + eps) gamma gate(z)
//
// A warp owns one head of one token, and a lane four consecutive channels at a time. The warp reads
// its row before it writes, so `raw` may alias y or y16. All arithmetic is float32, and y16 is y
// rounded to Half.
//
// A Half `raw` would leave its range, so it comes with a gain for each 16 channels of each chunk of
// Config::kScaledTokens tokens (gains.cuh).
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"

namespace gdn::norm_gate {

using common::View;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;

template <class Config>
struct Call {
  View<const typename Config::Raw, 3> raw;  // [token, head, channel]
  View<const typename Config::Element, 3> z;
  View<const typename Config::Gamma, 1> gamma;
  View<float, 3> y;
  View<Half, 3> y16;
  int rows, heads;
  float scale, eps;
  const float* raw_scales;  // the inverse gains: [chunk, head, channels / 16]
};

template <bool kSilu>
DEVICE float gate(float z) {
  return __fdividef(kSilu ? z : 1.f, 1.f + __expf(-z));
}

// A warp normalises and gates one row. gamma(first) returns the quad of weights from channel
// `first` on, scale(first) the factor of that quad of `raw`, and store(first, y) takes its results.
template <int kSize, bool kSilu, class Raw, class Z, class Scale, class Gamma, class Store>
DEVICE void finish_row(Raw raw, Z z_row, Scale scale, float eps, Gamma gamma, Store store) {
  constexpr int kQuads = common::ceil_div(kSize, 4 * 32);
  common::Quad o[kQuads], z[kQuads];
#pragma unroll
  for (int j = 0; j < kQuads; ++j) {
    const int first = 4 * (32 * j + common::lane());
    o[j] = common::load_quad(raw, first, kSize);
    z[j] = common::load_quad(z_row, first, kSize);
  }
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < 4 * kQuads; ++i) {
    float& x = o[i / 4].at[i % 4];
    x *= scale(4 * (32 * (i / 4) + common::lane()));
    squares = fmaf(x, x, squares);
  }
  const float inverse_rms = rsqrtf(common::sum_lanes(squares) * (1.f / kSize) + eps);
#pragma unroll
  for (int j = 0; j < kQuads; ++j) {
    const int first = 4 * (32 * j + common::lane());
    common::Quad y = gamma(first);
#pragma unroll
    for (int i = 0; i < 4; ++i) y.at[i] *= o[j].at[i] * inverse_rms * gate<kSilu>(z[j].at[i]);
    store(first, y);
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kSize = Config::kSize;
  const u32 row = blockIdx.x * kWarps + common::warp();
  if (row >= u32(call.rows)) return;
  const int token = row / call.heads, head = row % call.heads;
  const auto scale = [&](int first) {
    if constexpr (Config::kScaledTokens == 0) {
      return call.scale;
    } else {
      constexpr int kGains = common::ceil_div(kSize, 16);
      const i64 scaled_row = i64(token / Config::kScaledTokens) * call.heads + head;
      return call.scale * call.raw_scales[scaled_row * kGains + min(first / 16, kGains - 1)];
    }
  };
  finish_row<kSize, Config::kSilu>(
      call.raw[token][head], call.z[token][head], scale, call.eps,
      [&](int first) { return common::load_quad(call.gamma, first, kSize); },
      [&](int first, const common::Quad& y) {
        common::store_rounded(call.y[token][head], first, kSize, y);
        common::store_rounded(call.y16[token][head], first, kSize, y);
      });
}

}  // namespace gdn::norm_gate
