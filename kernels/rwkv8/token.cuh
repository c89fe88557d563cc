// One token of RWKV-8, as in decoding, on the two kernels of recurrent attention's.
//
// The first moves rho, and only reads rho_norm, since blocks with other columns need it too. The
// second adds up the parts, divides them by the sum of q, and moves rho_norm on.
#pragma once

#include "recurrent/finish.cuh"
#include "recurrent/one_token.cuh"
#include "rwkv8/sweep.cuh"

namespace rwkv8::token {

template <class Config>
struct Call {
  recurrent::Sweep<Config> sweep;  // its decay is [head, channel]
  View<const float, 3> rho_norm;   // null for zeros
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  recurrent::one_token::run(call.sweep, [&](const auto& slab) {
    return [&](int channel, float q) {
      const float norm = call.rho_norm.data ? call.rho_norm[slab.batch][slab.head][channel] : 0.f;
      const float decay = call.sweep.decay.heads.load(slab.head, channel);
      return recurrent::one_token::Factors{__fdividef(q, norm + kEpsilon), decay, q};
    };
  });
}

template <class Config>
struct FinishCall {
  recurrent::finish::Call<Config> parts;
  View<const typename Config::Element, 4> query;
  View<const float, 3> rho_norm;
  View<float, 3> rho_norm_out;  // null when unwanted
};

template <class Config>
DEVICE void finish(const FinishCall<Config>& call) {
  constexpr int kThreads = recurrent::finish::kThreads, kDepth = 8;
  const recurrent::finish::Place<Config> place(call.parts);
  const int head = place.head, channels = call.parts.channels;
  const auto query = call.query[place.batch][head][0];
  const auto norm = call.rho_norm[place.batch][head];
  const auto norm_out = call.rho_norm_out[place.batch][head];
  const bool moves = place.slab == 0 && call.rho_norm_out.data;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const common::Quad recalled = place.recalled();
  float total = 0.f;
  for (int first = threadIdx.x; first < channels; first += kDepth * kThreads) {
    // Loaded before any is stored: the compiler must assume that the two norms overlap.
    float next[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int channel = min(first + i * kThreads, channels - 1);
      const bool real = first + i * kThreads < channels;
      total += next[i] = query.load_padded(first + i * kThreads, channels);
      if (real && moves && call.rho_norm.data) {
        next[i] = fmaf(call.parts.decay.heads.load(head, channel), norm[channel], next[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      norm_out.store_if(moves && first + i * kThreads < channels, first + i * kThreads, next[i]);
    }
  }
  auto& of_warp = ptx::shared_memory<recurrent::finish::Shared>().weights;
  total = common::sum_lanes(total);
  if (lane() == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  common::Quad context = {};
  recurrent::add_scaled(context, 1.f / (common::sum_lanes(of_warp[lane()]) + kEpsilon), recalled);
  place.store(context);
}

}  // namespace rwkv8::token
