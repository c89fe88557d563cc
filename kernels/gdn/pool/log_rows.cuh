// The decays of a log (log.cuh) that has a gate for each row of the state. They go into the keys,
// not into the deltas. A thread works on whole rows here, so barriers must surround each call.
#pragma once

#include "gdn/pool/log_entries.cuh"

namespace gdn::logged {

// In shared memory.
template <class Config>
struct alignas(16) RowFactors {
  using S = Shape<Config>;
  using State = typename Config::State;

  float of_state[S::kRows];  // S has S0 times these
  float of_fold[S::kRows];   // a fold multiplies S0 by these, before `add_to`

  // Decays each key up to the last entry, and finds `of_state`.
  DEVICE void decay(const Slot<Config>& slot, const Entries<Config>& log) {
    const auto& stored = slot.record.rows[S::head()];
    S::each_row([&](int r) {
      float g[kLogTokens], after = 0.f;
#pragma unroll
      for (int j = 0; j < kLogTokens; ++j) g[j] = load_if(j < log.length, stored.g[j][r]);
      const float factor = kSame<State, float> ? 1.f : stored.factor[r];
#pragma unroll
      for (int j = kLogTokens - 1; j >= 0; --j) {
        if (j < log.length) log.keys[j][r] *= expf(after);
        after += g[j];
      }
      of_state[r] = factor * expf(after);
    });
  }

  // Brings the keys to the scale of the folded S0, and stores its factors.
  DEVICE void prepare_fold(const Slot<Config>& slot, const Entries<Config>& log,
                           float (&by_warp)[8]) {
    float power = 1.f;
    if constexpr (kSame<State, Half>) {
      const float largest = largest_in_bands<Config>([&](Band& quads, int band) {
        slot.load(quads, slot.state, band);
        scale_rows<Config>(quads, of_state, band);
      });
      power = power_for<Config>(log.bound(largest), by_warp);
    }
    S::each_row([&](int r) {
      const float kept = of_state[r];
      if constexpr (kSame<State, float>) {
        of_fold[r] = kept, of_state[r] = 1.f;
      } else {
        const float factor = common::mantissa_of(kept) * power, inverse = 1.f / factor;
        of_fold[r] = common::power_of(kept) * common::inverse_of_power(power);
        of_state[r] = slot.record.rows[S::head()].factor[r] = factor;
        for (int j = 0; j < log.length; ++j) log.keys[j][r] *= inverse;
      }
    });
  }
};

}  // namespace gdn::logged
