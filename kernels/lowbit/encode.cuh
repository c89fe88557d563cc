// The last kernel of `quantize`, which converts numbers to codes.
//
// A block owns kBlockElements consecutive elements (common/flat.cuh). Blocks take them from the end
// of x backwards, because the end is what `measure` has left in L2.
#pragma once

#include "common/flat.cuh"
#include "lowbit/codes.cuh"
#include "ptx/pdl.cuh"

namespace lowbit::encode {

enum Rule { kNearest, kTernary, kBinary };

template <class Config>
struct Call {
  common::Flat<typename Config::Element, Config::kDense> x;
  i8* codes;
  Scale scale;
  // If the caller gave the scale, this is its returned copy, which becomes NaN if x holds a NaN or
  // an infinity. Otherwise it is null.
  float* scale_copy;
  float limit;
};

template <Rule kRule>
DEVICE i8 code_of(float x, float scale, float limit) {
  // The sign is read from the bits, because a comparison would flush a negative subnormal to zero.
  const int sign = __float_as_uint(x) > 0x80000000 || x != x ? -1 : 1;
  if constexpr (kRule == kBinary) return sign;
  if constexpr (kRule == kTernary) return fabsf(x) >= scale ? sign : 0;
  return nearest_code(x, scale, limit);
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr u32 kInfinity = 0x7f800000, kNan = 0x7fc00000;
  ptx::wait_for_previous_kernel();
  const float scale = call.scale.load();
  u32 largest = 0;
  common::visit_block(call.x, gridDim.x - 1 - blockIdx.x, [&](i64 first, const auto& quad) {
    common::Vector<i8, 4> codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float x = common::widen(quad.at[i]);
      largest = max(largest, magnitude_bits(x));
      codes.at[i] = code_of<Config::kRule>(x, scale, call.limit);
    }
    common::store_flat(call.codes, first, call.x.count, codes);
  });
  if (call.scale_copy && largest >= kInfinity) *call.scale_copy = __uint_as_float(kNan);
}

}  // namespace lowbit::encode
