// Starts a prefill: says for each sequence which slot it starts from and which it ends in, and
// where the delta rule finds those states. A thread takes one sequence.
#pragma once

#include "gdn/call.cuh"
#include "gdn/slots.cuh"

namespace gdn::route {

constexpr int kThreads = 256;

// The float32 states that the rule reads, or those that it writes.
struct States {
  View<float, 1> firsts;  // each state's first element
  int by_slot;            // they are the pool's own; otherwise copies, one for each sequence

  DEVICE float* of(int sequence, int slot) const {
    return slot < 0 ? nullptr : &firsts[by_slot ? slot : sequence];
  }
};

struct Call {
  Slots slots, write_slots;
  View<const char, 1> fresh;  // may be null
  States read, written;
  int *sources, *targets;  // -1 for a start from zeros, and for no write
  Route* routes;
  int sequences;
};

DEVICE void run(const Call& call) {
  const int n = blockIdx.x * kThreads + threadIdx.x;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (n >= call.sequences) return;
  const int slot = call.slots.load(n, 0, n);
  const int source = call.fresh.data && call.fresh[n] ? -1 : slot;
  const int target = slot < 0 ? -1 : call.write_slots.load(n, 0, slot);
  call.sources[n] = source;
  call.targets[n] = target;
  call.routes[n] = {call.read.of(n, source), call.written.of(n, target)};
}

}  // namespace gdn::route
