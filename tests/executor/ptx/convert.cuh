// The host version of kernels/ptx/convert.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline float widen_half(u16 bits) { return executor::widen_half(bits); }
inline u16 round_to_half(float x) { return executor::round_to_half(x); }

#if DRAGONRT_ARCH >= 80
template <class Element>
u32 round_pair(float low, float high) {
  const auto round = kSame<Element, Half> ? executor::round_to_half : executor::round_to_bfloat16;
  return round(low) | u32(round(high)) << 16;
}

inline u32 subtract_bfloat16_pairs(u32 a, u32 b) {
  return round_pair<BFloat16>(__uint_as_float(a << 16) - __uint_as_float(b << 16),
                              __uint_as_float(a & 0xffff0000) - __uint_as_float(b & 0xffff0000));
}
#endif

}  // namespace ptx
