// Makes given states the S0 of slots of a pool with a log (log.cuh), and empties their logs. Their
// histories must go to the start of the ring. A block takes one head of one slot.
#pragma once

#include "gdn/pool/log.cuh"

namespace gdn::log_write {

using namespace logged;

template <class Config>
struct Call {
  View<Record<Config>, 1> pool;
  Slots slots;
  View<const typename Config::Source, 4> state;  // [entry, head, key, value]; null if S0 is there
};

// Returns the factor.
template <class Config>
DEVICE float write_state(const Slot<Config>& slot, View<const typename Config::Source, 2> state) {
  using S = Shape<Config>;
  const auto load = [&](Band& quads, int band) {
#pragma unroll
    for (int i = 0; i < kBandRows / 4; ++i) {
      quads[i] = {};
      if (S::row(band, i) < Config::kKeySize)
        quads[i] = common::load_quad(state[S::row(band, i)], S::first_column(), Config::kValueSize);
    }
  };
  float factor = 1.f;
  if constexpr (kSame<typename Config::State, Half>)
    factor = power_for<Config>(largest_in_bands<Config>(load), ptx::shared_memory<float[8]>());
#pragma unroll 1
  for (int band = 0; band < S::kBands; ++band) {
    Band quads;
    load(quads, band);
    scale(quads, common::inverse_of_power(factor));
    slot.store(quads, band);
  }
  return factor;
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using S = Shape<Config>;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const i64 index = call.slots.load(S::entry(), 0, S::entry());
  if (index < 0) return;
  const Slot<Config> slot(call.pool[index]);
  const float factor = call.state.data ? write_state(slot, call.state[S::entry()][S::head()]) : 1.f;
  if constexpr (Config::kByChannel)
    S::each_row([&](int r) { slot.record.rows[S::head()].factor[r] = factor; });
  if (threadIdx.x > 0) return;
  slot.head.position = {Config::kTaps - 1, 0, 0, 0};
  slot.head.factor = factor;
}

}  // namespace gdn::log_write
