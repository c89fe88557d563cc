// Numbers every run of kTokens tokens of every sequence, for arrays with an entry for each.
//
// A packed sequence has at most one more run than the multiples of kTokens that it passes, so its
// places follow from its offset alone. Some places then stay empty.
#pragma once

#include "common/warp.cuh"

namespace gdn {

template <int kTokens>
struct ChunkIndex {
  int sequences, count;

  template <class AnyCall>
  DEVICE static int first_of(const AnyCall& call, int sequence) {
    return call.offsets.data ? call.offsets.load(sequence, 0, call.tokens) / kTokens + sequence
                             : sequence * common::ceil_div(call.tokens, kTokens);
  }

  template <class AnyCall>
  DEVICE int sequence_at(const AnyCall& call, int place) const {
    if (!call.offsets.data) return place / common::ceil_div(call.tokens, kTokens);
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (first_of(call, middle) <= place ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace gdn
