// Turns floats and int8 codes into bfloat16 operands without losing bits (8.0). A float is split
// into limbs: bfloat16 numbers of falling magnitude that add up to it.
#pragma once

#include "common/fragment.cuh"

namespace common {

// Returns the next limb of two floats as a bfloat16 pair, and leaves the remainders in the floats.
// Two limbs hold 16 bits of the significand and three hold all 24. A float too large for bfloat16
// ends up as NaN.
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

// Converts bytes 2 * which and 2 * which + 1 of a word from int8 to a bfloat16 pair. The conversion
// instructions have a quarter of the throughput, so this works on the bits: in bfloat16, 0x4300 + n
// is 128 + n and 0x4380 is 256, so (0x4300 | low seven bits) - (0x4300 | sign bit) is the code.
DEVICE u32 codes_to_pair(u32 word, int which) {
  const u32 biased = __byte_perm(word, 0x43, which ? 0x4342 : 0x4140);
  return ptx::subtract_bfloat16_pairs(biased & 0xff7fff7f, biased & 0xff80ff80);
}

}  // namespace common
