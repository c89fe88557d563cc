// A scanning warp's 16 value columns, of the state and of v or dO. It holds both transposed.
#pragma once

#include "gdn/segments/segment.cuh"
#include "ptx/schedule.cuh"

namespace gdn::segments {

// Calls visit(stored, held) for the thread's elements of a head's state. The keys are permuted as
// by channel_at, and so are the values if kPermuted is set.
template <class Config, bool kPermuted, class Float, class Visit>
DEVICE void each_state_element(Accumulator (&state)[kKeyBlocks<Config>], View<Float, 2> stored,
                               int slab, Visit visit) {
  if (!stored.data) return;
  const int column = 16 * slab + (kPermuted ? channel_at(fragment_row(0)) : fragment_row(0));
  const int first = lane() % 4 * 4;
  auto row = stored[first];
  row.data = &row[column];
#pragma unroll
  for (int n = 0; n < 4 * kKeyBlocks<Config>; ++n) {
    const int i = n / 4, slot = n % 4, e = slot % 2 + slot / 2 * 4;
    const bool inside = 16 * i + 15 < Config::kKeySize || 16 * i + first + slot < Config::kKeySize;
#pragma unroll
    for (int r = 0; r < 4; r += 2) {
      const int offset = kPermuted ? r : 4 * r;
      if (inside && column + offset < Config::kValueSize) visit(row[offset], state[i].value[e + r]);
    }
    ptx::walk(row.data, (slot == 3 ? 13 : 1) * stored.stride[0]);
    if (kKeyBlocks<Config> > 12 && n % 16 == 15) ptx::stop_reordering();
  }
}

template <class Config, class Float, class Visit>
DEVICE void each_state_element(Accumulator (&state)[kKeyBlocks<Config>],
                               const View<Float, 4>& states, int sequence, int head, int slab,
                               Visit visit) {
  if (states.data) each_state_element<Config, true>(state, states[sequence][head], slab, visit);
}

// One chunk of v or dO in shared memory.
template <class Config>
struct SlabInput {
  using Element = typename Config::Element;
  Element stored[kChunk][16];

  // Starts the warp's copies. Tokens from `length` on become zeros.
  DEVICE void start(View<const Element, 2> rows, int length, u32 chunk, int slab) {
    constexpr int kEach = 16 / sizeof(Element), kVectors = 16 / kEach;
#pragma unroll
    for (int top = 0; top < kChunk; top += 32 / kVectors) {
      const int row = top + lane() / kVectors, column = lane() % kVectors * kEach;
      const int t = chunk * kChunk + row, channel = 16 * slab + column;
      ptx::start_copy(&stored[row][column], rows[t].data + channel,
                      t < length && channel < Config::kValueSize);
    }
  }

  DEVICE Accumulator load() const {
    return make_block(
        [&](int e) { return widen(stored[fragment_column(e)][channel_at(fragment_row(e))]); });
  }
};

}  // namespace gdn::segments
