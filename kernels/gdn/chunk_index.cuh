// Indexes the chunks of kTokens tokens of all sequences, for arrays with an entry for each chunk.
//
// A packed sequence has at most one more chunk than the multiples of kTokens that it crosses. So
// its first index can be offset / kTokens + sequence, which needs no prefix sum over the lengths
// but leaves some indices unused.
#pragma once

#include "common/warp.cuh"

namespace gdn {

template <int kTokens>
struct ChunkIndex {
  int sequences, count;  // `count` includes the unused indices

  // The index of a sequence's first chunk.
  template <class AnyCall>
  DEVICE static int first_of(const AnyCall& call, int sequence) {
    return call.offsets ? call.offsets[sequence] / kTokens + sequence
                        : sequence * common::ceil_div(call.tokens, kTokens);
  }

  // The sequence that an index belongs to. For an unused index, it is the sequence before the gap.
  template <class AnyCall>
  DEVICE int sequence_at(const AnyCall& call, int index) const {
    if (!call.offsets) return index / common::ceil_div(call.tokens, kTokens);
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (first_of(call, middle) <= index ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace gdn
