// Ends a prefill: zeroes the output of each sequence whose slot lies outside the pool. A block
// takes one head of one sequence.
#pragma once

#include "gdn/layer/sequences.cuh"
#include "gdn/slots.cuh"

namespace gdn::zero_padding {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

template <class Element>
struct Call {
  View<Element, 4> out;  // [batch, token, head, channel]
  Slots slots;
  Sequences sequences;
  int heads, channels;
};

template <class Element>
DEVICE void run(const Call<Element>& call) {
  const int n = blockIdx.x / call.heads, head = blockIdx.x % call.heads;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (call.slots.load(n, 0, n) >= 0) return;
  const Sequence sequence = call.sequences[n];
  const auto rows = sequence.of(call.out).head(head);
  for (int t = common::warp(); t < sequence.length; t += kWarps) {
    for (int first = 4 * lane(); first < call.channels; first += 4 * 32)
      common::store_rounded(rows[t], first, call.channels, {});
  }
}

}  // namespace gdn::zero_padding
