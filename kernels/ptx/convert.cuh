// Conversions between float and the 16-bit types, rounding to nearest even.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

DEVICE float widen_half(u16 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

DEVICE u16 round_to_half(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

#if DRAGONRT_ARCH >= 80
template <class Element>
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (kSame<Element, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DEVICE u32 subtract_bfloat16_pairs(u32 a, u32 b) {
  constexpr u32 kMinusOnes = 0xbf80bf80;
  u32 difference;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(difference) : "r"(b), "r"(kMinusOnes), "r"(a));
  return difference;
}
#endif

}  // namespace ptx
