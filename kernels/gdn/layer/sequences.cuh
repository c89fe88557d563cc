// Where a call's sequences lie: each in a batch row of its own, or all packed into one.
#pragma once

#include "gdn/call.cuh"

namespace gdn {

struct Sequence {
  int batch, first_token, length;

  // The sequence's own tokens, of an array [batch, token, ...].
  template <class Array>
  DEVICE auto of(const Array& array) const {
    return array[batch].from(first_token);
  }
};

struct Sequences {
  Offsets offsets;
  int count, tokens;  // `tokens` are those of a batch row

  // Counted over all batch rows. start(count) is the end of the last sequence.
  DEVICE int start(int n) const { return offsets ? offsets[n] : n * tokens; }

  DEVICE Sequence operator[](int n) const {
    if (!offsets) return {n, 0, tokens};
    return {0, offsets[n], offsets[n + 1] - offsets[n]};
  }

  // The last sequence that starts no later than `token`, or else the first.
  DEVICE int at(int token) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (start(middle) <= token ? low : high) = middle;
    }
    return low;
  }
};

// Tokens [begin, end) of a batch row, for a kernel that takes each token alone.
struct Run {
  int batch, begin, end;
};

// Cuts each batch row into runs of `length` tokens, without regard to its sequences.
struct Runs {
  Sequences sequences;
  int length, per_row, count;

  // It leaves out the tokens outside every sequence, and is empty from `count` on.
  DEVICE Run operator[](u32 index) const {
    if (index >= u32(count)) return {};
    const int begin = index % per_row * length, batch = index / per_row;
    const int end = begin + min(length, sequences.tokens - begin);
    if (!sequences.offsets) return {batch, begin, end};
    return {batch, max(begin, sequences.offsets[0]), min(end, sequences.offsets[sequences.count])};
  }
};

}  // namespace gdn
