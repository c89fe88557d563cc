// One token of RWKV-8, as in decoding, built on recurrent/one_token.cuh and recurrent/finish.cuh.
// The formula is that of forward.cuh, and all arithmetic is float32.
//
// The first kernel updates rho. It only reads rho_norm, because the blocks of other columns need
// the old value too. The second adds up the parts, divides them by the sum of q, and updates
// rho_norm.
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
  const recurrent::finish::Position<Config> position(call.parts);
  const int head = position.head, channels = call.parts.channels;
  const auto query = call.query[position.batch][head][0];
  const auto norm = call.rho_norm[position.batch][head];
  const auto norm_out = call.rho_norm_out[position.batch][head];
  const bool updates_norm = position.slab == 0 && call.rho_norm_out.data;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const common::Quad recalled = position.recalled();
  float total = 0.f;
  for (int first = threadIdx.x; first < channels; first += kDepth * kThreads) {
    // All norms are loaded before any is stored. The two arrays may alias, so the compiler cannot
    // reorder these itself.
    float next[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int channel = min(first + i * kThreads, channels - 1);
      const bool valid = first + i * kThreads < channels;
      total += next[i] = query.load_padded(first + i * kThreads, channels);
      if (valid && updates_norm && call.rho_norm.data) {
        next[i] = fmaf(call.parts.decay.heads.load(head, channel), norm[channel], next[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      norm_out.store_if(updates_norm && first + i * kThreads < channels, first + i * kThreads,
                        next[i]);
    }
  }
  auto& of_warp = ptx::shared_memory<recurrent::finish::Shared>().weights;
  total = common::sum_lanes(total);
  if (lane() == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  common::Quad context = {};
  add_scaled(context, 1.f / (common::sum_lanes(of_warp[lane()]) + kEpsilon), recalled);
  position.store(context);
}

}  // namespace rwkv8::token
