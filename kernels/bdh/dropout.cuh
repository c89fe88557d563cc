// The dropout mask, a function of the seed and an element's index. reference/bdh.py has the same.
//
// Seven rounds like Philox 2x32's (Salmon et al., 2011) give each neuron of a quad 16 random bits.
// The counter is the quad's index and its token's, and the seed's two halves key the rounds in
// turn.
#pragma once

#include "bdh/integers.cuh"
#include "common/view.cuh"

namespace bdh {

struct Dropout {
  Integers seed;
  int threshold;  // a neuron is dropped if its bits are below this
  int quads;      // of a head
  float scale;    // 1 / (1 - probability)
};

// The mask of one head.
class Mask {
  static constexpr u32 kMultiplier = 0xd256d193u;
  const u64 keys;
  const u32 threshold;
  u32 first_quad;
  const float scale;

 public:
  DEVICE Mask(const Dropout& dropout, int head)
      : keys(dropout.seed[0] ^ 0x9e3779b97f4a7c15ull),  // so that the seed 0 leaves no fixed point
        threshold(u32(dropout.threshold) << 16),
        first_quad(head * dropout.quads),
        scale(dropout.scale) {}

  // Another head's, without loading the seed again.
  DEVICE Mask of_head(const Dropout& dropout, int head) const {
    Mask other = *this;
    other.first_quad = head * dropout.quads;
    return other;
  }

  // The bits of the quad from `neuron` on, a word for each pair. Tokens are counted through all
  // batch rows.
  DEVICE common::Vector<u32, 2> bits(u32 token, u32 neuron) const {
    u32 a = first_quad + neuron / 4, b = token;
#pragma unroll
    for (u32 round = 0; round < 7; ++round) {
      const u32 high = __umulhi(a, kMultiplier), low = a * kMultiplier;
      a = high ^ b ^ u32(keys >> round % 2 * 32);
      b = low;
    }
    return {a, b};
  }

  // The factor of neuron 0 or 1 of a pair.
  DEVICE float factor(u32 pair_bits, int neuron) const {
    return (neuron ? pair_bits : pair_bits << 16) < threshold ? 0.f : scale;
  }

  DEVICE common::Quad factors(u32 token, u32 neuron) const {
    const auto [a, b] = bits(token, neuron).at;
    return {factor(a, 0), factor(a, 1), factor(b, 0), factor(b, 1)};
  }
};

}  // namespace bdh
