// The gated RMS norm that ends the layer. With o = scale * raw, and a sigmoid or SiLU gate:
//
//     y = o rsqrt(mean(o^2) + eps) gamma gate(z)
//
// A warp owns one head of a run of tokens, kInFlight at a time. It reads its rows before it writes,
// so `raw` may alias y or y16. All arithmetic is float32, and y16 is y rounded to Half.
//
// With kScaledTokens, `raw` comes with a gain for each 16 channels of each chunk of so many tokens
// (gdn/gains.cuh), which keeps a Half in range.
#pragma once

#include "gdn/layer/activation.cuh"
#include "gdn/layer/row.cuh"
#include "gdn/layer/sequences.cuh"
#include "ptx/pdl.cuh"

namespace gdn::norm_gate {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;

template <class Config>
struct Inputs {
  View<const typename Config::Raw, 4> raw;  // [batch, token, head, channel]
  View<const typename Config::Element, 4> z;
  View<const typename Config::Gamma, 1> gamma;
  Runs runs;
  int heads;
  float eps;
};

template <class Config>
struct Call {
  Inputs<Config> inputs;
  View<typename Config::Output, 4> y;
  View<Half, 4> y16;        // only with kHalfCopy
  const float* raw_scales;  // the inverse gains: [chunk, head, channels / 16]
  float scale;
  // So many blocks take the first tokens beside the previous kernel, which is still at later ones.
  int concurrent_blocks;
};

// A warp's work, in either pass.
template <class Config>
struct Job : RowShare<Config::kSize, 32, Config::kVectorized> {
  int head;
  Run run;
  float gamma[Job::kCount];

  DEVICE Job(const Inputs<Config>& inputs, u32 block) {
    const u32 warp = block * kWarps + common::warp();
    head = warp % inputs.heads;
    run = inputs.runs[warp / inputs.heads];
#pragma unroll
    for (int i = 0; i < Job::kCount; i += 4) {
      const common::Quad quad = common::load_quad(inputs.gamma, this->channel(i), Config::kSize);
#pragma unroll
      for (int j = 0; j < 4; ++j) gamma[i + j] = quad.at[j];
    }
  }

  template <class Element>
  DEVICE auto rows_of(View<Element, 4> array) const {
    return this->cursor(array[run.batch].head(head), run.begin);
  }
};

// Turns a lane's share of o, with zeros for missing channels, into that of y.
template <int kSize, bool kSilu, int kCount, class Z>
DEVICE void finish_row(float (&o)[kCount], const Z& z, const float (&gamma)[kCount], float eps) {
  float squares = 0.f;
#pragma unroll
  for (const float x : o) squares = fmaf(x, x, squares);
  const float inverse_rms = rsqrtf(common::sum_lanes(squares) * (1.f / kSize) + eps);
#pragma unroll
  for (int i = 0; i < kCount; ++i) o[i] = gamma[i] * (o[i] * inverse_rms * activation<kSilu>(z[i]));
}

// The factor of `raw` for the quad from `channel` on, in all of the job's tokens.
template <class Config>
DEVICE float scale_of(const Call<Config>& call, const Job<Config>& job, int channel) {
  if constexpr (Config::kScaledTokens == 0) {
    return call.scale;
  } else {
    static_assert(Config::kScaledTokens % Config::kInFlight == 0, "a run lies within one chunk");
    const i64 row = i64(job.run.begin / Config::kScaledTokens) * call.inputs.heads + job.head;
    return call.scale * call.raw_scales[row * common::ceil_div(Config::kSize, 16) + channel / 16];
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kInFlight = Config::kInFlight, kCount = Job<Config>::kCount;
  const bool concurrent = blockIdx.x < u32(call.concurrent_blocks);
  concurrent ? ptx::run_beside_previous_kernel() : ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  // In both parts the last tokens come first, while L2 still holds them from the delta rule.
  const u32 end = call.concurrent_blocks + (concurrent ? 0 : gridDim.x);
  const Job<Config> job(call.inputs, end - 1 - blockIdx.x);
  auto raw_rows = job.rows_of(call.inputs.raw);
  auto z_rows = job.rows_of(call.inputs.z);
  auto y_rows = job.rows_of(call.y);
  auto y16_rows = job.rows_of(call.y16);
#pragma unroll 1
  for (int left = job.run.end - job.run.begin; left > 0; left -= kInFlight) {
    decltype(raw_rows.load()) raw[kInFlight];
    decltype(z_rows.load()) z[kInFlight];
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      raw[t] = raw_rows.load(t < left);
      z[t] = z_rows.load(t < left);
    }
    float scales[kCount / 4];
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) scales[j] = scale_of(call, job, job.clamped(4 * j));
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      float y[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) y[i] = raw[t][i] * scales[i / 4];
      finish_row<Config::kSize, Config::kSilu>(y, z[t], job.gamma, call.inputs.eps);
      y_rows.store(y, t < left);
      if constexpr (Config::kHalfCopy) y16_rows.store(y, t < left);
    }
  }
}

}  // namespace gdn::norm_gate
