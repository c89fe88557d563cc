// Floats and int8 codes as bfloat16 operands, without losing their bits (8.0).
#pragma once

#include "common/fragment.cuh"

namespace common {

// Rounds two floats to a bfloat16 pair and leaves in them what the rounding missed. Two calls
// take 16 bits of each and three take all 24, up to bfloat16's largest number; past it, NaN.
DEVICE u32 peel_pair(float& low, float& high) {
  const u32 pair = ptx::round_pair<BFloat16>(low, high);
  low -= widen_from_pair<BFloat16>(pair, 0);
  high -= widen_from_pair<BFloat16>(pair, 1);
  return pair;
}

DEVICE Operand peel_block(Accumulator& block) {
  Operand limb;
#pragma unroll
  for (int i = 0; i < 4; ++i) limb.pair[i] = peel_pair(block.value[2 * i], block.value[2 * i + 1]);
  return limb;
}

// Codes 2 * which and the next of a word, as a bfloat16 pair. In bfloat16, 0x4300 + n is 128 + n
// and 0x4380 is 256, so the low seven bits less the sign bit give the code. The conversion
// instructions have a quarter of the throughput.
DEVICE u32 codes_to_pair(u32 word, int which) {
  const u32 biased = __byte_perm(word, 0x43, which ? 0x4342 : 0x4140);
  return ptx::subtract_bfloat16_pairs(biased & 0xff7fff7f, biased & 0xff80ff80);
}

}  // namespace common
