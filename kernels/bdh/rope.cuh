// Rotary position embedding: pair p of the neurons is turned by position * theta^(-2p / N).
//
// A frequency is a fraction of a turn in 64-bit fixed point. Its product with a position drops the
// whole turns by overflowing, so an angle is as accurate at position 1e9 as at position 1.
#pragma once

#include "bdh/integers.cuh"

namespace bdh {

struct Rope {
  Integers positions;    // of each batch row's first token
  double exponent_step;  // -2 log2(theta) / N

  DEVICE u64 frequency(int pair) const {
    const double turns = exp2(pair * exponent_step) * 0.15915494309189535;
    return u64((turns - floor(turns)) * 0x1p64);
  }
};

struct Turn {
  float cosine, sine;

  // The hardware's approximations err by 4e-7, which only float32 results would show.
  template <class Element>
  DEVICE static Turn of(i64 position, u64 frequency) {
    const float phase = int(u64(position) * frequency >> 32);
    Turn turn;
    if constexpr (kSame<Element, float>) {
      sincospif(phase * 0x1p-31f, &turn.sine, &turn.cosine);
    } else {
      __sincosf(phase * (3.14159265f * 0x1p-31f), &turn.sine, &turn.cosine);
    }
    return turn;
  }

  DEVICE Turn reversed() const { return {cosine, -sine}; }

  DEVICE void apply(float& u, float& w) const {
    const float turned = u * cosine - w * sine;
    w = w * cosine + u * sine;
    u = turned;
  }
};

}  // namespace bdh
