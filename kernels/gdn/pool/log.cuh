// A pool with a log, whose state is not written at each step. A slot keeps an older state S0 and up
// to kLogTokens tokens since, each with its unit key k, its delta and its gate g:
//
//     S = factor e^(sum of all g) S0 + sum_j e^(sum of g after j) k_j (x) delta_j
//
// The sums of g are never differences, so a reset costs later tokens no digits. When a step would
// overflow the log, the log is folded into S0. A 16-bit S0 is then scaled only by powers of two,
// and `factor` takes the rest of the decay, so that a slow decay is not rounded away.
//
// With a decay by channel, g and `factor` have an entry for each row of S (log_rows.cuh).
//
// The value heads of a key head share its keys and its history, and their blocks run in any order.
// So both are rings, in which a step writes no entry that it reads. Each head has its own position.
//
// A block takes one head of one slot, in bands of 32 rows. A warp owns 32 columns, a quad to a
// lane, and its four groups of eight lanes take the quads of rows in turn. Head sizes are padded
// with zeros to multiples of 32.
#pragma once

#include "common/packed.cuh"
#include "common/range.cuh"
#include "gdn/call.cuh"
#include "gdn/slots.cuh"
#include "ptx/shared.cuh"

namespace gdn::logged {

using common::ceil_div;
using common::Quad;

constexpr int kLogTokens = 16, kMostStepTokens = 8;
constexpr int kKeyRing = kLogTokens + kMostStepTokens;
constexpr int kBandRows = 32;

// A thread's quads of a band of the state.
using Band = Quad[kBandRows / 4];

struct alignas(16) Position {
  int history_end;  // where the next input goes in the history's ring
  int first_key;    // where the log starts in the keys' ring
  int length;
  int rewindable;  // the tokens of the last step that have not been taken back
};

struct Head {
  Position position;
  float g[kLogTokens];
  float factor;  // of a 16-bit S0
};

// For a place that is less than one turn past the ring's end.
DEVICE int wrapped(int place, int size) { return place < size ? place : place - size; }

template <class Config>
struct Shape {
  static constexpr int kWarps = ceil_div(Config::kValueSize, 32);
  static constexpr int kBands = ceil_div(Config::kKeySize, kBandRows);
  static constexpr int kRows = kBandRows * kBands, kColumns = 32 * kWarps, kThreads = kColumns;
  static constexpr int kKeyChannels = Config::kKeyHeads * Config::kKeySize;
  static constexpr int kChannels = 2 * kKeyChannels + Config::kHeads * Config::kValueSize;
  static constexpr int kHistoryRing = Config::kTaps - 1 + kMostStepTokens;
  static constexpr int kGroup = Config::kHeads / Config::kKeyHeads;

  // A key in shared memory. The padding lets each lane read another key without bank conflicts.
  using Key = float[kRows + 4];

  DEVICE static int first_column() { return threadIdx.x / 32 * 32 + lane() % 8 * 4; }
  // The row of the thread's i-th quad of a band.
  DEVICE static int row(int band, int i) {
    return band * kBandRows + i / 4 * 16 + lane() / 8 * 4 + i % 4;
  }
  // The column of a thread that works on one alone.
  DEVICE static int column() { return first_column() + lane() / 8; }

  // Calls visit(r) for the rows of a thread that works on rows alone.
  template <class Visit>
  DEVICE static void each_row(Visit visit) {
#pragma unroll 1
    for (int r = threadIdx.x; r < kRows; r += kThreads) visit(r);
  }

  // A block's entry of `slots`, and its heads.
  DEVICE static int entry() { return blockIdx.x / Config::kHeads; }
  DEVICE static int head() { return blockIdx.x % Config::kHeads; }
  DEVICE static int key_head() {
    return Config::kCyclicHeads ? head() % Config::kKeyHeads : head() / kGroup;
  }
  DEVICE static bool is_first_of_group() {
    return Config::kCyclicHeads ? head() < Config::kKeyHeads : head() % kGroup == 0;
  }
};

// A slot, as LogFormat.record lays it out. Its sizes are constants, because a step is short enough
// for the arithmetic of addresses to matter.
template <class Config, bool = Config::kByChannel, class S = Shape<Config>>
struct Record {
  typename Config::State states[Config::kHeads][S::kRows][S::kColumns];
  float keys[Config::kKeyHeads][kKeyRing][S::kRows];
  float deltas[Config::kHeads][kLogTokens][S::kColumns];
  float history[S::kHistoryRing][32 * ceil_div(S::kChannels, 32)];
  Head heads[4 * ceil_div(Config::kHeads, 4)];
};

template <class Config, class S>
struct Record<Config, true, S> : Record<Config, false> {
  struct {
    float g[kLogTokens][S::kRows], factor[S::kRows];
  } rows[Config::kHeads];  // in place of those of `heads`
};

// The block's head of a slot.
template <class Config>
struct Slot : Shape<Config> {
  using S = Shape<Config>;
  using State = typename Config::State;
  using StateQuad = common::Packed<State, 4>;

  Record<Config>& record;
  State (&state)[S::kRows][S::kColumns] = record.states[S::head()];
  float (&keys)[kKeyRing][S::kRows] = record.keys[S::key_head()];
  float (&deltas)[kLogTokens][S::kColumns] = record.deltas[S::head()];
  Head& head = record.heads[S::head()];

  DEVICE explicit Slot(Record<Config>& record) : record(record) {}

  DEVICE float factor() const { return kSame<State, float> ? 1.f : head.factor; }

  // The j-th of the convolution's earlier inputs, oldest first.
  DEVICE float earlier_input(const Position& position, int j, int channel) const {
    const int place = wrapped(position.history_end + kMostStepTokens + j, S::kHistoryRing);
    return record.history[place][channel];
  }

  // Loads a band from `rows`, which are those of S0 or a copy of them.
  DEVICE static void load(Band& quads, const State (*rows)[S::kColumns], int band) {
#pragma unroll
    for (int i = 0; i < kBandRows / 4; ++i) {
      const auto x = reinterpret_cast<const StateQuad&>(rows[S::row(band, i)][S::first_column()]);
      quads[i] = {x[0], x[1], x[2], x[3]};
    }
  }

  // Stores a band of S0, and leaves in `quads` what it was rounded to.
  DEVICE void store(Band& quads, int band) const {
#pragma unroll
    for (int i = 0; i < kBandRows / 4; ++i) {
      const auto x = StateQuad::of([&](int c) { return quads[i].at[c]; });
      reinterpret_cast<StateQuad&>(state[S::row(band, i)][S::first_column()]) = x;
      quads[i] = {x[0], x[1], x[2], x[3]};
    }
  }
};

DEVICE void scale(Band& quads, float factor) {
#pragma unroll
  for (int e = 0; e < kBandRows; ++e) quads[e / 4].at[e % 4] *= factor;
}

template <class Config>
DEVICE void scale_rows(Band& quads, const float* factors, int band) {
#pragma unroll
  for (int e = 0; e < kBandRows; ++e)
    quads[e / 4].at[e % 4] *= factors[Shape<Config>::row(band, e / 4)];
}

// The largest magnitude in the bands that load(quads, band) gives the thread.
template <class Config, class Load>
DEVICE float largest_in_bands(Load load) {
  float largest = 0.f;
#pragma unroll 1
  for (int band = 0; band < Shape<Config>::kBands; ++band) {
    Band quads;
    load(quads, band);
#pragma unroll
    for (int e = 0; e < kBandRows; ++e) largest = fmaxf(largest, fabsf(quads[e / 4].at[e % 4]));
  }
  return largest;
}

// The power of two in the factor of a Half S0, which brings its entries to at most 2^15. Each
// thread gives a bound on its own entries. It has a barrier.
template <class Config>
DEVICE float power_for(float bound, float (&by_warp)[8]) {
  bound = common::max_lanes(fmaxf(bound, 0x1p-100f));
  if (lane() == 0) by_warp[threadIdx.x / 32] = bound;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < Shape<Config>::kWarps; ++warp) bound = fmaxf(bound, by_warp[warp]);
  return common::power_of(bound) * 0x1p-14f;
}

}  // namespace gdn::logged
