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
#endif

}  // namespace ptx
