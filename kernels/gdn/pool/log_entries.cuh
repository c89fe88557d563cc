// The entries of a slot's log (log.cuh) as a block holds them, and their terms in the state.
#pragma once

#include "gdn/pool/log.cuh"
#include "ptx/async_copy.cuh"

namespace gdn::logged {

// The lanes of each half warp hold the entries backwards, which makes a sum over later tokens a
// prefix sum.
DEVICE int entry_of_lane() { return kLogTokens - 1 - lane() % kLogTokens; }

DEVICE float load_if(bool condition, const float& source) {
  return __uint_as_float(ptx::load_bits_if(condition, source));
}

// The decays that a log's entries have undergone by the last of them.
class Decays {
  float since;

 public:
  float all;

  // `g` is that of the lane's entry, and zero past the last.
  DEVICE explicit Decays(float g) {
    const float from_entry = common::running_sum(g);
    const float after = __shfl_up_sync(common::kAllLanes, from_entry, 1);
    since = expf(lane() == 0 ? 0.f : after);
    all = expf(__shfl_sync(common::kAllLanes, from_entry, kLogTokens - 1));
  }

  DEVICE float of(int entry) const {
    return __shfl_sync(common::kAllLanes, since, kLogTokens - 1 - entry);
  }
};

template <class Config>
struct Entries {
  using S = Shape<Config>;

  typename S::Key* keys;  // in shared memory
  int length;
  float g;                   // of the lane's entry
  float deltas[kLogTokens];  // of the thread's column

  // Starts the loads. The keys are one group of copies, which the caller waits for.
  DEVICE Entries(const Slot<Config>& slot, const Position& position, typename S::Key* keys)
      : keys(keys), length(position.length) {
    if constexpr (!Config::kByChannel)
      g = load_if(entry_of_lane() < length, slot.head.g[entry_of_lane()]);
#pragma unroll
    for (int j = 0; j < kLogTokens; ++j)
      deltas[j] = load_if(j < length, slot.deltas[j][S::column()]);
    // Eight lanes copy a key's band.
#pragma unroll
    for (int first = 0; first < kLogTokens; first += S::kThreads / 8) {
      const int j = first + threadIdx.x / 8, own = threadIdx.x % 8 * 4;
      const float* key = slot.keys[wrapped(position.first_key + j, kKeyRing)];
#pragma unroll
      for (int r = 0; r < S::kRows; r += kBandRows) {
        if (j < length) ptx::start_copy(&keys[j][own + r], key + own + r);
      }
    }
    ptx::commit_copies();
  }

  // Decays each delta up to the last entry, and returns the decay of S0.
  DEVICE float decay() {
    const Decays decays(g);
#pragma unroll
    for (int j = 0; j < kLogTokens; ++j) deltas[j] *= decays.of(j);
    return decays.all;
  }

  // Adds each entry's k (x) delta.
  DEVICE void add_to(Band& quads, int band) const {
#pragma unroll
    for (int j = 0; j < kLogTokens; ++j) {
      if (j >= length) break;
      float delta[4];
#pragma unroll
      for (int c = 0; c < 4; ++c)
        delta[c] = __shfl_sync(common::kAllLanes, deltas[j], lane() % 8 + 8 * c);
#pragma unroll
      for (int i = 0; i < kBandRows / 4; i += 4) {
        const Quad key = reinterpret_cast<const Quad&>(keys[j][S::row(band, i)]);
#pragma unroll
        for (int e = 0; e < 16; ++e) {
          float& sum = quads[i + e / 4].at[e % 4];
          sum = fmaf(key.at[e / 4], delta[e % 4], sum);
        }
      }
    }
  }

  // What a fold multiplies S0 by, before `add_to`, and the factor of the result.
  struct Fold {
    float kept, factor;
  };

  // Brings the deltas to the scale of the folded S0. For a Half S0 it has a barrier.
  DEVICE Fold prepare_fold(const Slot<Config>& slot, float old_factor, float (&by_warp)[8]) {
    using State = typename Config::State;
    const float kept = old_factor * decay();
    if constexpr (kSame<State, float>) return {kept, 1.f};
    float power = 1.f;
    if constexpr (kSame<State, Half>) {
      const float largest = largest_in_bands<Config>(
          [&](Band& quads, int band) { slot.load(quads, slot.state, band); });
      power = power_for<Config>(bound(kept * largest), by_warp);
    }
    const float factor = common::mantissa_of(kept) * power, inverse = 1.f / factor;
#pragma unroll
    for (float& delta : deltas) delta *= inverse;
    return {common::power_of(kept) * common::inverse_of_power(power), factor};
  }

  // Given the thread's largest entry of the decayed S0. The largest of the threads' bounds holds
  // for all of S, since no entry of a unit key exceeds 1.
  DEVICE float bound(float largest) const {
    float added = 0.f;
#pragma unroll
    for (const float delta : deltas) added += fabsf(delta);
    return 2.f * fmaxf(largest, added);
  }
};

}  // namespace gdn::logged
