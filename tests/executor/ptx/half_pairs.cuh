// The host version of kernels/ptx/half_pairs.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

template <class Function>
u32 on_half_pairs(u32 a, u32 b, Function function) {
  const auto on = [&](int shift) {
    const float x = executor::widen_half(a >> shift), y = executor::widen_half(b >> shift);
    return u32(executor::round_to_half(function(x, y))) << shift;
  };
  return on(0) | on(16);
}

inline u32 multiply_half_pairs(u32 a, u32 b) {
  return on_half_pairs(a, b, [](float x, float y) { return x * y; });
}

inline u32 larger_magnitudes(u32 a, u32 b) {
  return on_half_pairs(a, b, [](float x, float y) { return fmaxf(fabsf(x), fabsf(y)); });
}

}  // namespace ptx
