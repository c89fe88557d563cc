// Gives the states and histories of slots of a pool with a log (log.cuh), and changes nothing.
// A block takes one head of one slot, and a share of its history's channels.
#pragma once

#include "gdn/pool/log.cuh"

namespace gdn::log_read {

using namespace logged;

template <class Config>
struct Call {
  Pool<typename Config::State> pool;
  Slots slots;
  View<float, 3> history;  // [entry, channel, token]
  View<float, 4> state;    // [entry, head, key, value]
  int channels;
  int skips_zeros;  // the state of a missing slot is left unwritten
};

template <class Config>
DEVICE void read_history(const Call<Config>& call, int n, int head, i64 slot, int end) {
  constexpr int kThreads = Shape<Config>::kThreads;
  const int ring = call.pool.history_ring, length = ring - kMostStepTokens;
  for (int c = head * kThreads + threadIdx.x; c < call.channels;
       c += call.pool.value_heads * kThreads) {
    for (int j = 0; j < length; ++j) {
      const int place = wrapped(end + kMostStepTokens + j, ring);
      call.history[n][c][j] = slot < 0 ? 0.f : call.pool.history[slot][place][c];
    }
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using S = Shape<Config>;
  const int n = blockIdx.x / call.pool.value_heads, head = blockIdx.x % call.pool.value_heads;
  const auto store = [&](int row, const Quad& x) {
    if (row < Config::kKeySize)
      common::store_quad(call.state[n][head][row], S::first_column(), Config::kValueSize, x);
  };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const i64 index = call.slots.load(n, 0, n);
  if (index < 0) {
    for (int i = 0; i < S::kRows / 4 && !call.skips_zeros; ++i) store(S::row(0, i), {});
    return read_history(call, n, head, index, 0);
  }
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const Slot<Config> slot(call.pool, index, head);
  const Position position = slot.head.position;
  slot.fetch_log(shared, position);
  read_history(call, n, head, index, position.history_end);
  slot.wait_for_log();
  const Decays decays(shared.g, position.length);
  slot.add_log(shared, position.length, decays, slot.factor() * decays.all, 1.f, store);
}

}  // namespace gdn::log_read
