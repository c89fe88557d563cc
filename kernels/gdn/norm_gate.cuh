// The end of the packed layer: y = o rsqrt(mean(o^2) + eps) gamma gate(z), with o = scale * raw.
//
// A warp owns one head of one token, four neighbouring channels a lane. It reads the row before
// it writes, so `raw` may be y or y16 itself. All arithmetic is float32.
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
};

template <class Config>
DEVICE float gate(float z) {
  return __fdividef(Config::kSilu ? z : 1.f, 1.f + __expf(-z));
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kSize = Config::kSize, kQuads = common::ceil_div(kSize, 4 * 32);
  const u32 row = blockIdx.x * kWarps + common::warp();
  if (row >= u32(call.rows)) return;
  const int token = row / call.heads, head = row % call.heads;

  common::Quad o[kQuads], z[kQuads];
#pragma unroll
  for (int j = 0; j < kQuads; ++j) {
    const int first = 4 * (32 * j + common::lane());
    o[j] = common::load_quad(call.raw[token][head], first, kSize);
    z[j] = common::load_quad(call.z[token][head], first, kSize);
  }
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < 4 * kQuads; ++i) {
    float& x = o[i / 4].at[i % 4];
    x *= call.scale;
    squares = fmaf(x, x, squares);
  }
  const float inverse_rms = rsqrtf(common::sum_lanes(squares) * (1.f / kSize) + call.eps);
#pragma unroll
  for (int j = 0; j < kQuads; ++j) {
    const int first = 4 * (32 * j + common::lane());
    common::Quad y = common::load_quad(call.gamma, first, kSize);
#pragma unroll
    for (int i = 0; i < 4; ++i) y.at[i] *= o[j].at[i] * inverse_rms * gate<Config>(z[j].at[i]);
    common::store_rounded(call.y[token][head], first, kSize, y);
    common::store_rounded(call.y16[token][head], first, kSize, y);
  }
}

}  // namespace gdn::norm_gate
