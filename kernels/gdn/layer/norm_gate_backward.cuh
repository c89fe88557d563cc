// The backward pass of norm_gate.cuh, with o = raw. With r = rsqrt(mean(o^2) + eps) and n = r o:
//
//     grad n = grad y gamma gate(z)             grad o = r (grad n - n mean(n grad n))
//     grad z = grad y gamma n gate'(z)          grad gamma = sum over the rows of grad y n gate(z)
//
// A warp owns one head of a long run of tokens. At the end, the block's warps add up their sums for
// gamma in shared memory, behind its one barrier, and sum_partials.cuh adds up the blocks'. All
// arithmetic is float32.
#pragma once

#include "gdn/layer/norm_gate.cuh"
#include "ptx/shared.cuh"

namespace gdn::norm_gate_backward {

using norm_gate::Job;
using norm_gate::kThreads;
using norm_gate::kWarps;

template <class Config>
struct Call {
  norm_gate::Inputs<Config> inputs;
  View<const typename Config::Raw, 4> grad_y;
  View<typename Config::Raw, 4> grad_raw;
  View<typename Config::Element, 4> grad_z;
  View<float, 2> partials;  // [block, channel]
  // If set, the launch runs beside the previous one, and waits for it only before it ends.
  int concurrent;
};

template <class Config>
using Shared = float[kWarps][Config::kSize];

// A lane's share of one row's gradients.
template <class Config>
struct RowGradients {
  static constexpr int kCount = Job<Config>::kCount;
  float raw[kCount], z[kCount], gamma[kCount];

  template <class Raw, class Z>
  DEVICE RowGradients(const Job<Config>& job, const Raw& o, const Z& z_row, const Raw& grad_y,
                      float eps) {
    float grad_n[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Activated<Config::kSilu> gate(z_row[i]);
      const float gated = grad_y[i] * gate.value;
      grad_n[i] = gated * job.gamma[i];
      gamma[i] = gated;
      z[i] = grad_y[i] * job.gamma[i] * gate.derivative;
    }
    const float r = rsqrtf(job.dot(o, o) * (1.f / Config::kSize) + eps);
    const float along = job.dot(o, grad_n) * (1.f / Config::kSize) * r;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float n = o[i] * r;
      raw[i] = r * fmaf(-along, n, grad_n[i]);
      z[i] *= n;
      gamma[i] *= n;
    }
  }
};

template <class Config>
DEVICE void store_partial(const Call<Config>& call, const Job<Config>& job,
                          const typename Job<Config>::Floats& grad_gamma) {
  auto& by_warp = ptx::shared_memory<Shared<Config>>();
  const int warp = common::warp();
#pragma unroll
  for (int i = 0; i < Job<Config>::kCount; ++i) {
    if (job.exists(i)) by_warp[warp][job.channel(i)] = grad_gamma[i];
  }
  __syncthreads();
  for (int channel = threadIdx.x; channel < Config::kSize; channel += kThreads) {
    float sum = 0.f;
#pragma unroll
    for (const auto& sums : by_warp) sum += sums[channel];
    call.partials[blockIdx.x][channel] = sum;
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kInFlight = Config::kInFlight, kCount = Job<Config>::kCount;
  call.concurrent ? ptx::run_beside_previous_kernel() : ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Job<Config> job(call.inputs, blockIdx.x);
  auto raw_rows = job.rows_of(call.inputs.raw), grad_y_rows = job.rows_of(call.grad_y);
  auto z_rows = job.rows_of(call.inputs.z);
  auto grad_raw_rows = job.rows_of(call.grad_raw);
  auto grad_z_rows = job.rows_of(call.grad_z);
  float grad_gamma[kCount] = {};
#pragma unroll 1
  for (int left = job.run.end - job.run.begin; left > 0; left -= kInFlight) {
    decltype(raw_rows.load()) raw[kInFlight], grad_y[kInFlight];
    decltype(z_rows.load()) z[kInFlight];
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      raw[t] = raw_rows.load(t < left);
      z[t] = z_rows.load(t < left);
      grad_y[t] = grad_y_rows.load(t < left);
    }
    // A concurrent launch starts on only a few SMs, whose registers hold too few loads to keep
    // memory busy. So it prefetches the next tokens, one for each of the lanes that share a sector.
    const int ahead = 1 + lane() % kInFlight;
    const bool prefetches = call.concurrent && kInFlight + ahead <= left;
    raw_rows.prefetch(ahead, prefetches);
    z_rows.prefetch(ahead, prefetches);
    grad_y_rows.prefetch(ahead, prefetches);
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      const RowGradients<Config> grad(job, raw[t], z[t], grad_y[t], call.inputs.eps);
      grad_raw_rows.store(grad.raw, t < left);
      grad_z_rows.store(grad.z, t < left);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (t < left) grad_gamma[i] += grad.gamma[i];
      }
    }
  }
  store_partial(call, job, grad_gamma);
  ptx::outlast_previous_kernel();
}

}  // namespace gdn::norm_gate_backward
