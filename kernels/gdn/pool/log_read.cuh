// Gives the states and histories of slots of a pool with a log (log.cuh), and changes nothing.
// A block takes one head of one slot, and a share of its history's channels.
#pragma once

#include "gdn/pool/log_rows.cuh"

namespace gdn::log_read {

using namespace logged;

template <class Config>
struct Call {
  View<Record<Config>, 1> pool;
  Slots slots;
  View<float, 3> history;  // [entry, channel, token]
  View<float, 4> state;    // [entry, head, key, value]
  int skips_zeros;         // the state of a missing slot is left unwritten
};

template <class Config>
struct Shared {
  typename Shape<Config>::Key keys[kLogTokens];
  RowFactors<Config> rows;  // used only with kByChannel
};

// Stores input(j, channel).
template <class Config, class Input>
DEVICE void store_history(const Call<Config>& call, Input input) {
  using S = Shape<Config>;
  for (int c = S::head() * S::kThreads + threadIdx.x; c < S::kChannels;
       c += Config::kHeads * S::kThreads) {
    for (int j = 0; j + 1 < Config::kTaps; ++j) call.history[S::entry()][c][j] = input(j, c);
  }
}

template <class Config>
DEVICE void store_band(const Call<Config>& call, const Band& quads, int band) {
  using S = Shape<Config>;
  const auto state = call.state[S::entry()][S::head()];
#pragma unroll
  for (int i = 0; i < kBandRows / 4; ++i) {
    if (S::row(band, i) < Config::kKeySize)
      common::store_quad(state[S::row(band, i)], S::first_column(), Config::kValueSize, quads[i]);
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using S = Shape<Config>;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const i64 index = call.slots.load(S::entry(), 0, S::entry());
  if (index < 0) {
#pragma unroll 1
    for (int band = 0; band < S::kBands && !call.skips_zeros; ++band) store_band(call, {}, band);
    return store_history(call, [](int, int) { return 0.f; });
  }
  const Slot<Config> slot(call.pool[index]);
  const Position position = slot.head.position;
  auto& shared = ptx::shared_memory<Shared<Config>>();
  Entries<Config> log(slot, position, shared.keys);
  store_history(call, [&](int j, int channel) { return slot.earlier_input(position, j, channel); });
  const float kept = Config::kByChannel ? 1.f : slot.factor() * log.decay();
  ptx::wait_copies<0>();
  __syncthreads();
  if constexpr (Config::kByChannel) {
    shared.rows.decay(slot, log);
    __syncthreads();
  }
#pragma unroll 1
  for (int band = 0; band < S::kBands; ++band) {
    Band quads;
    slot.load(quads, slot.state, band);
    Config::kByChannel ? scale_rows<Config>(quads, shared.rows.of_state, band) : scale(quads, kept);
    log.add_to(quads, band);
    store_band(call, quads, band);
  }
}

}  // namespace gdn::log_read
