// How the scans of chunk_mma keep Half operands in range; common/range.cuh defines gains. BFloat16
// needs none.
//
// A scan is linear in each value column, so each of its warps has two gains of its own for every
// chunk. One is that of the state, whose registers hold it times the gain, and of what is added to
// it. The other is that of the errors: E or Z, and the operand of their solve.
//
// Both come from bounds that are known before the serial chain needs them, and are folded into
// factors that the scan applies anyway. The bounds are linear in the largest entries of the warp's
// state and input (V or dO), and their coefficients are prepared with the chunk. They rest on this:
// a token with beta |k|^2 <= 2 lengthens a column of the state by no more than its input adds.
// Without norms a token may break that rule, and the bounds are multiplied by the largest |T|.
#pragma once

#include "common/range.cuh"

namespace gdn {

using common::gain_for;
using common::inverse_of_power;
using common::max_lanes;
using common::scaled;

template <class Config>
constexpr bool kHasGains = kSame<typename Config::Element, Half>;

// The gain of P. Unit rows bound its entries by 2; other rows may need all of Half's range.
template <class Config>
constexpr float kPGain = Config::kNormalize ? 1024.f : 1.f;

// A column of the state is at most this many times as long as its largest entry.
template <class Config>
constexpr float kColumnLength = Config::kKeySize <= 128 ? 12.f : 16.f;

DEVICE float length_of(float squares) { return squares * rsqrtf(squares + 1e-30f); }

struct Bound {
  float by_state, by_input;

  DEVICE float operator()(float state, float input) const {
    return fmaf(by_state, state, by_input * input);
  }
};

struct TokenSizes {
  float beta, key_length, key_scale;  // the length is that after normalisation, by key_scale
  float kept;                         // the decay of what it writes, until the chunk's scan ends
  // For an input of 1: what the token adds to a column's length, and the operand that does so.
  float added, operand;
};

// Bounds the state after a chunk, and the operands that are added to it. The warp's lanes share the
// chunk's tokens.
template <class Config, int kEach>
DEVICE Bound bound_next_state(const TokenSizes (&tokens)[kEach], float chunk_decay) {
  float rewritten = 1.f, by_input = 0.f;  // a token also writes back what it recalls
#pragma unroll
  for (const TokenSizes& x : tokens) {
    rewritten = fmaxf(rewritten, fabsf(x.beta) * x.key_length * fmaxf(x.key_scale, x.key_length));
  }
  rewritten = max_lanes(rewritten);
#pragma unroll
  for (const TokenSizes& x : tokens) {
    const float bound = fmaf(32 * kEach * rewritten, fabsf(x.added), fabsf(x.operand));
    by_input = fmaxf(by_input, x.kept * bound);
  }
  return {kColumnLength<Config> * chunk_decay * rewritten, max_lanes(by_input)};
}

// Bounds what a forward chunk's tokens recall of a state whose largest entry is 1. It may not look
// at later tokens (see Gains::choose_errors), so without norms it assumes their keys'
// length.
template <class Config>
DEVICE float bound_recall(float first_decay) {
  return kColumnLength<Config> * (Config::kNormalize ? 1.f : 16.f) * first_decay;
}

// A scan warp's gains.
struct Gains {
  static constexpr float kMostForHalves = 0x1p15f;  // the largest gain that is itself a Half

  float state;
  float next_state, errors;  // for the chunk whose recall has started

  // The true size of the state's largest entry. What was rounded to zero may have been as large as
  // the least Half.
  template <int kCount>
  DEVICE float measure(const common::Operand (&rounded_state)[kCount]) const {
    return fmaxf(common::largest(rounded_state), 0x1p-24f) * inverse_of_power(state);
  }

  // For a pass that stores the output, whose sums share the errors' gain.
  template <class Config>
  DEVICE void choose_errors(float recalled, float largest_value) {
    if constexpr (Config::kScaledOutput) {
      // The output keeps the gain until norm_gate.cuh, so this leaves room for sums over the chunk.
      errors = fminf(gain_for(fmaf(1024.f, largest_value, recalled)), kMostForHalves);
    } else {
      // A gain decides which numbers are subnormal, so one that an output passes through must not
      // depend on later tokens. This one leaves room for any V.
      errors = fminf(gain_for(recalled), 0.25f);
    }
  }

  // V times the errors' gain, which must be at most kMostForHalves.
  DEVICE common::Operand to_errors(const common::Operand& values) const {
    return scaled(values, common::narrow_pair<Half>(errors, errors));
  }

  // The factors that take a number from one gain to another. A chunk that writes nothing allows any
  // gain for the next state, and its zeros must not meet an infinity.
  DEVICE float state_to_errors() const { return errors * inverse_of_power(state); }
  DEVICE float errors_to_next_state() const {
    return fminf(next_state * inverse_of_power(errors), 0x1p100f);
  }
  DEVICE float decay_to_next_state(float decay) const {
    return decay * inverse_of_power(state) * next_state;
  }
  template <class Config>
  DEVICE float errors_to_output() const {
    return Config::kScaledOutput ? 1.f : inverse_of_power(errors);
  }
};

}  // namespace gdn
