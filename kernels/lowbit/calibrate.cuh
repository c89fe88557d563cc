// The first two kernels of `quantize`, which compute its scale and leave it on the device:
//
//     scale = max((sum or maximum of |x|) / divisor, 1e-8)
//
// In `measure`, each block reduces its share of |x| to one float64. `settle`, a single block,
// reduces those. The order of the additions depends only on the element count. NaN and infinity
// propagate to the scale.
#pragma once

#include "common/flat.cuh"
#include "common/warp.cuh"
#include "lowbit/codes.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared.cuh"

namespace lowbit::calibrate {

constexpr int kThreads = common::kBlockThreads;

struct Shared {
  double of_warp[kThreads / 32];
};

// The sum or the maximum. Unlike fmax, this maximum propagates NaN.
template <bool kMax>
DEVICE double combine(double a, double b) {
  return !kMax ? a + b : b > a || b != b ? b : a;
}

// Thread 0 gets the block's result.
template <bool kMax>
DEVICE double combine_block(double x) {
  auto& of_warp = ptx::shared_memory<Shared>().of_warp;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    x = combine<kMax>(x, __shfl_xor_sync(common::kAllLanes, x, distance));
  }
  if (common::lane() == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
#pragma unroll
  for (int warp = 1; warp < kThreads / 32; ++warp) x = combine<kMax>(x, of_warp[warp]);
  return x;
}

template <class Config>
struct MeasureCall {
  common::Flat<typename Config::Element, Config::kDense> x;
  double* parts;
};

template <class Config>
DEVICE void measure(const MeasureCall<Config>& call) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  double sum = 0;
  u32 largest = 0;
  for (i64 block = blockIdx.x; block * common::kBlockElements < call.x.count; block += gridDim.x) {
    common::visit_block(call.x, block, [&](i64, const auto& quad) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 bits = magnitude_bits(common::widen(quad.at[i]));
        largest = max(largest, bits);
        sum += __uint_as_float(bits);
      }
    });
  }
  const double part = combine_block<Config::kMax>(Config::kMax ? __uint_as_float(largest) : sum);
  if (threadIdx.x == 0) call.parts[blockIdx.x] = part;
}

struct SettleCall {
  const double* parts;  // null if the scale is given
  double divisor;
  Scale given;
  float* scale;
  int part_count;
};

template <class Config>
DEVICE void settle(const SettleCall& call) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  double x = 0;
  for (int i = threadIdx.x; i < call.part_count; i += kThreads) {
    x = combine<Config::kMax>(x, call.parts[i]);
  }
  x = combine_block<Config::kMax>(x);
  if (threadIdx.x == 0) {
    *call.scale = call.parts ? clamp_scale(float(x / call.divisor)) : call.given.load();
  }
}

}  // namespace lowbit::calibrate
