// Makes given states the S0 of slots of a pool with a log (log.cuh), and empties their logs. Their
// histories must go to the start of the ring. A block takes one head of one slot.
#pragma once

#include "gdn/pool/log.cuh"

namespace gdn::log_write {

using namespace logged;

template <class Config>
struct Call {
  Pool<typename Config::State> pool;
  Slots slots;
  View<const typename Config::Source, 4> state;  // [entry, head, key, value]; null if S0 is there
};

// Returns the factor.
template <class Config>
DEVICE float write_state(const Slot<Config>& slot, View<const typename Config::Source, 2> state) {
  using S = Shape<Config>;
  const auto each_quad = [&](auto visit) {
#pragma unroll 1
    for (int base = 0; base < S::kRows; base += 32) {
      Quad quads[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (S::row(base, i) < Config::kKeySize)
          quads[i] =
              common::load_quad(state[S::row(base, i)], S::first_column(), Config::kValueSize);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(S::row(base, i), quads[i]);
    }
  };
  float factor = 1.f;
  if constexpr (kSame<typename Config::State, Half>) {
    float largest = 0.f;
    each_quad([&](int, const Quad& quad) {
#pragma unroll
      for (const float x : quad.at) largest = fmaxf(largest, fabsf(x));
    });
    factor = power_for(max_block<Config>(largest, ptx::shared_memory<float[8]>()));
  }
  each_quad([&](int row, Quad quad) {
#pragma unroll
    for (float& x : quad.at) x *= common::inverse_of_power(factor);
    slot.store(row, quad);
  });
  return factor;
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const int n = blockIdx.x / call.pool.value_heads, head = blockIdx.x % call.pool.value_heads;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const i64 index = call.slots.load(n, 0, n);
  if (index < 0) return;
  const Slot<Config> slot(call.pool, index, head);
  const float factor = call.state.data ? write_state(slot, call.state[n][head]) : 1.f;
  if (threadIdx.x > 0) return;
  slot.head.position = {call.pool.history_ring - kMostStepTokens, 0, 0, 0};
  slot.head.factor = factor;
}

}  // namespace gdn::log_write
