// Conversions between float and the element types: float, Half and BFloat16.
#pragma once

#include "ptx/convert.cuh"

namespace common {

DEVICE float widen(float x) { return x; }
DEVICE float widen(Half x) { return ptx::widen_half(x.bits); }
DEVICE float widen(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }

// Element `which` (0 or 1) of two that share a register.
template <class Element>
DEVICE float widen_from_pair(u32 pair, int which) {
  if constexpr (kSame<Element, BFloat16>) {
    return __uint_as_float(which ? pair & 0xffff0000u : pair << 16);
  } else {
    return widen(Element{u16(pair >> 16 * which)});
  }
}

// Rounds to nearest even.
template <class Element>
DEVICE Element narrow(float x) {
  if constexpr (kSame<Element, float>) {
    return x;
  } else if constexpr (kSame<Element, Half>) {
    return {ptx::round_to_half(x)};
  } else {
#if DRAGONRT_ARCH >= 80
    return {u16(ptx::round_pair<BFloat16>(x, 0.f))};
#else
    const u32 bits = __float_as_uint(x);
    return {x != x ? u16(0x7fff) : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
  }
}

template <class Element>
DEVICE u32 narrow_pair(float low, float high) {
#if DRAGONRT_ARCH >= 80
  return ptx::round_pair<Element>(low, high);
#else
  return narrow<Element>(low).bits | u32(narrow<Element>(high).bits) << 16;
#endif
}

// kCount consecutive elements, aligned so that they move in one vector access.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Vector {
  Element at[kCount];
};

}  // namespace common
