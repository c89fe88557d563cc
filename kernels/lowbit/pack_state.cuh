// Quantizes x to int8, with a scale for each run of `run` elements:
//
//     scale = max(max |x| / 127, 1e-8)          code = round(x / scale)
//
// If a run is exactly the quads of kRunLanes neighbouring lanes, a block owns kBlockElements
// elements (common/flat.cuh) and reads them once. For any other length (kRunLanes = 0), a warp owns
// a run and reads it twice.
#pragma once

#include "common/flat.cuh"
#include "common/warp.cuh"
#include "lowbit/codes.cuh"
#include "ptx/pdl.cuh"

namespace lowbit::pack_state {

constexpr float kLimit = 127.f;

template <class Config>
struct Call {
  common::Flat<typename Config::Element, Config::kDense> x;
  i8* codes;
  float* scales;
  i64 run;
};

template <int kLanes>
DEVICE float scale_of_lanes(u32 largest) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(common::kAllLanes, largest, distance));
  }
  return clamp_scale(ptx::divide(__uint_as_float(largest), kLimit));
}

template <class Config>
DEVICE void pack_in_one_pass(const Call<Config>& call) {
  constexpr u64 kRun = 4 * Config::kRunLanes;
  common::visit_block(call.x, blockIdx.x, [&](i64 first, const auto& quad) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) largest = max(largest, magnitude_bits(common::widen(quad.at[i])));
    const float scale = scale_of_lanes<Config::kRunLanes>(largest);
    common::Vector<i8, 4> codes;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      codes.at[i] = nearest_code(common::widen(quad.at[i]), scale, kLimit);
    common::store_flat(call.codes, first, call.x.count, codes);
    if (first % kRun == 0 && first < call.x.count) call.scales[first / kRun] = scale;
  });
}

template <class Config>
DEVICE void pack_in_two_passes(const Call<Config>& call) {
  const i64 number = i64(blockIdx.x) * (common::kBlockThreads / 32) + common::warp();
  const i64 begin = number * call.run, end = min(begin + call.run, call.x.count);
  if (begin >= end) return;
  u32 largest = 0;
  for (i64 i = begin + common::lane(); i < end; i += 32) {
    largest = max(largest, magnitude_bits(common::widen(call.x[i])));
  }
  const float scale = scale_of_lanes<32>(largest);
  for (i64 i = begin + common::lane(); i < end; i += 32) {
    call.codes[i] = nearest_code(common::widen(call.x[i]), scale, kLimit);
  }
  if (common::lane() == 0) call.scales[number] = scale;
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  ptx::wait_for_previous_kernel();
  if constexpr (Config::kRunLanes > 0) {
    pack_in_one_pass(call);
  } else {
    pack_in_two_passes(call);
  }
}

}  // namespace lowbit::pack_state
