// Takes back the last tokens of slots of a pool with a log (log.cuh). A thread moves one position.
#pragma once

#include "gdn/pool/log.cuh"

namespace gdn::log_rewind {

using namespace logged;

constexpr int kThreads = 128;

struct Call {
  View<Head, 2> heads;  // [slot, head]
  Slots slots;
  View<const char, 1> tokens;
  int bytes_each;  // of `tokens`
  int entries, value_heads, history_ring;
};

DEVICE void run(const Call& call) {
  const u32 thread = blockIdx.x * kThreads + threadIdx.x, n = thread / call.value_heads;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (n >= u32(call.entries)) return;
  const i64 slot = call.slots.load(n, 0, n);
  const char* address = &call.tokens[n];
  const i64 wanted = call.bytes_each == 8 ? *(const i64*)address : *(const int*)address;
  if (slot < 0 || wanted <= 0) return;
  Position& stored = call.heads[slot][thread % call.value_heads].position;
  const auto [history_end, first_key, length, rewindable] = stored;
  const int count = min(wanted, i64(rewindable)), ring = call.history_ring;
  stored = {wrapped(history_end + ring - count, ring), first_key, length - count,
            rewindable - count};
}

}  // namespace gdn::log_rewind
