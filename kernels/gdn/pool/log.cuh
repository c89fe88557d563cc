// A pool with a log, whose state is not written at each step. A slot keeps an older state S0 and up
// to kLogTokens tokens since, each with its unit key k, its delta and its gate g:
//
//     S = factor e^(sum of all g) S0 + sum_j e^(sum of g after j) k_j (x) delta_j
//
// The sums of g are never differences, so a reset costs later tokens no digits. When a step would
// overflow the log, the log is first folded into S0. A 16-bit S0 is then scaled only by powers of
// two, and `factor` takes the rest of the decay, so that a slow decay is not rounded away.
//
// The value heads of a key head share its keys and its history, and their blocks run in any order.
// So both are rings, in which a step writes no entry that it reads. Each head has its own position.
//
// A block takes one head of one slot. A warp owns 32 columns, a quad to a lane, and its four groups
// of eight lanes take the quads of rows in turn. Head sizes are padded with zeros to multiples
// of 32.
#pragma once

#include "common/packed.cuh"
#include "common/range.cuh"
#include "gdn/call.cuh"
#include "gdn/slots.cuh"
#include "ptx/async_copy.cuh"

namespace gdn::logged {

using common::Quad;

constexpr int kLogTokens = 16, kMostStepTokens = 8;
constexpr int kKeyRing = kLogTokens + kMostStepTokens;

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

template <class State>
struct Pool {
  View<State, 4> states;   // [slot, head, key, value]
  View<float, 4> keys;     // [slot, key head, kKeyRing, key]
  View<float, 4> deltas;   // [slot, head, kLogTokens, value]
  View<float, 3> history;  // [slot, history_ring, channel]
  View<Head, 2> heads;
  int key_heads, value_heads, cyclic_heads, history_ring;
};

// The decays that a log's first `count` tokens have undergone by the last of them.
struct Decays {
  float since;  // of the lane's entry; see entry_of_lane
  float all;

  // The lanes hold the entries backwards, which makes a sum over later tokens a prefix sum.
  DEVICE static int entry_of_lane() { return kLogTokens - 1 - lane() % kLogTokens; }

  DEVICE Decays(const float (&g)[kLogTokens], int count) {
    const float from_entry =
        common::running_sum(entry_of_lane() < count ? g[entry_of_lane()] : 0.f);
    const float after = __shfl_up_sync(common::kAllLanes, from_entry, 1);
    since = lane() == 0 ? 1.f : expf(after);
    all = expf(__shfl_sync(common::kAllLanes, from_entry, kLogTokens - 1));
  }

  DEVICE float of(int entry) const {
    return __shfl_sync(common::kAllLanes, since, kLogTokens - 1 - entry);
  }
};

template <class Config>
struct Shape {
  static constexpr int kWarps = common::ceil_div(Config::kValueSize, 32);
  static constexpr int kRows = 32 * common::ceil_div(Config::kKeySize, 32), kColumns = 32 * kWarps;
  static constexpr int kThreads = kColumns;

  DEVICE static int first_column() { return threadIdx.x / 32 * 32 + lane() % 8 * 4; }
  // The thread's i-th row of those from `base` on, which is a multiple of 16.
  DEVICE static int row(int base, int i) { return base + i / 4 * 16 + lane() / 8 * 4 + i % 4; }
  // The column of a thread that works on one alone.
  DEVICE static int column() { return first_column() + lane() / 8; }
};

template <class Config>
struct alignas(16) Shared {
  float keys[kLogTokens][Shape<Config>::kRows], deltas[kLogTokens][Shape<Config>::kColumns];
  float g[kLogTokens];
  float by_warp[8];
};

// The block's largest x, behind a barrier.
template <class Config>
DEVICE float max_block(float x, float (&by_warp)[8]) {
  x = common::max_lanes(fmaxf(x, 0.f));
  if (lane() == 0) by_warp[threadIdx.x / 32] = x;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < Shape<Config>::kWarps; ++warp) x = fmaxf(x, by_warp[warp]);
  return x;
}

// The power of two in the factor of a Half S0, which brings its entries to at most 2^15.
DEVICE float power_for(float bound) { return common::power_of(fmaxf(bound, 0x1p-100f)) * 0x1p-14f; }

// One head of one slot.
template <class Config>
struct Slot : Shape<Config> {
  using S = Shape<Config>;
  using State = typename Config::State;
  using StateQuad = common::Packed<State, 4>;

  State* state;
  float *keys, *deltas;
  Head& head;

  DEVICE Slot(const Pool<State>& pool, i64 slot, int head)
      : state(pool.states[slot][head].data),
        keys(pool.keys[slot][key_head_of(pool, head)].data),
        deltas(pool.deltas[slot][head].data),
        head(pool.heads[slot][head]) {}

  // The thread's quad of a row of S0.
  DEVICE StateQuad& quad(int row) const {
    return *reinterpret_cast<StateQuad*>(state + row * S::kColumns + S::first_column());
  }

  DEVICE float factor() const { return kSame<State, float> ? 1.f : head.factor; }

  // Starts to copy the log to shared memory. It is there after `wait_for_log`.
  DEVICE void fetch_log(Shared<Config>& shared, const Position& position) const {
    for (int i = 4 * threadIdx.x; i < position.length * S::kRows; i += 4 * S::kThreads) {
      const int entry = i / S::kRows, row = i % S::kRows;
      const float* key = keys + wrapped(position.first_key + entry, kKeyRing) * S::kRows;
      ptx::start_copy(&shared.keys[entry][row], key + row);
    }
    for (int i = 4 * threadIdx.x; i < position.length * S::kColumns; i += 4 * S::kThreads)
      ptx::start_copy(&shared.deltas[0][0] + i, deltas + i);
    ptx::commit_copies();
    if (threadIdx.x < position.length) shared.g[threadIdx.x] = head.g[threadIdx.x];
  }

  DEVICE static void wait_for_log() {
    ptx::wait_copies<0>();
    __syncthreads();
  }

  // Calls store(row, quad) for the thread's quads of kept S0 + scale (the log's terms).
  template <class Store>
  DEVICE void add_log(const Shared<Config>& shared, int length, const Decays& decays, float kept,
                      float scale, Store store) const {
#pragma unroll 1
    for (int base = 0; base < S::kRows; base += 32) {
      Quad sums[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const StateQuad stored = quad(S::row(base, i));
        sums[i] = {kept * stored[0], kept * stored[1], kept * stored[2], kept * stored[3]};
      }
#pragma unroll 2
      for (int j = 0; j < length; ++j) {
        Quad delta = reinterpret_cast<const Quad&>(shared.deltas[j][S::first_column()]);
        const float decay = decays.of(j);
#pragma unroll
        for (float& x : delta.at) x = x * decay * scale;
#pragma unroll
        for (int i = 0; i < 8; i += 4) {
          const Quad key = reinterpret_cast<const Quad&>(shared.keys[j][S::row(base, i)]);
#pragma unroll
          for (int e = 0; e < 16; ++e) {
            float& sum = sums[i + e / 4].at[e % 4];
            sum = fmaf(key.at[e / 4], delta.at[e % 4], sum);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) store(S::row(base, i), sums[i]);
    }
  }

  DEVICE void store(int row, const Quad& x) const {
    quad(row) = StateQuad::of([&](int c) { return x.at[c]; });
  }

  // Folds the log into S0, and returns the new factor.
  DEVICE float fold(Shared<Config>& shared, int length, float factor) const {
    const Decays decays(shared.g, length);
    float kept = factor * decays.all;
    factor = 1.f;
    if constexpr (!kSame<State, float>) {
      const float power = kSame<State, Half> ? power_for(bound(shared, length, decays, kept)) : 1.f;
      factor = common::mantissa_of(kept) * power;
      kept = common::power_of(kept) * common::inverse_of_power(power);
    }
    add_log(shared, length, decays, kept, 1.f / factor,
            [&](int row, const Quad& x) { store(row, x); });
    return factor;
  }

 private:
  // On the entries of S. No entry of a unit key exceeds 1.
  DEVICE float bound(Shared<Config>& shared, int length, const Decays& decays, float kept) const {
    float largest = 0.f, added = 0.f;
#pragma unroll 8
    for (int i = 0; i < S::kRows / 4; ++i) {
      const StateQuad stored = quad(S::row(0, i));
#pragma unroll
      for (int c = 0; c < 4; ++c) largest = fmaxf(largest, fabsf(stored[c]));
    }
    for (int j = 0; j < length; ++j)
      added = fmaf(decays.of(j), fabsf(shared.deltas[j][S::column()]), added);
    return 2.f * max_block<Config>(fmaxf(kept * largest, added), shared.by_warp);
  }
};

}  // namespace gdn::logged
