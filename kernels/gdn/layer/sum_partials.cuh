// Ends a backward pass: adds up each weight gradient's partial sums, in float32 and in a fixed
// order, and rounds the total to the weight's type.
//
// A block takes 32 entries of one gradient. Its warps take the partial sums in turn, and meet in
// shared memory behind one barrier.
#pragma once

#include "common/any_float.cuh"
#include "common/view.cuh"
#include "common/warp.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared.cuh"

namespace gdn::sum_partials {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kMostSums = 5;
constexpr int kInFlight = 16;  // partial sums whose loads are issued together

using Shared = float[kWarps][32];

struct Sum {
  common::View<const float, 3> partials;  // [partial sum, row, column]
  common::AnyFloats total;                // [row, column]
  int count, columns;
  int blocks_across, blocks;  // for a row, and in all
};

struct Call {
  Sum sums[kMostSums];  // unused ones have no blocks
};

DEVICE void add_up(const Sum& sum, int block) {
  const int row = block / sum.blocks_across, warp = common::warp();
  const int column = block % sum.blocks_across * 32 + common::lane();
  const auto partials = sum.partials.head(row).head(min(column, sum.columns - 1));
  float total = 0.f;
  for (int base = warp; base < sum.count; base += kWarps * kInFlight) {
    float loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = base + i * kWarps;
      loaded[i] = index < sum.count ? partials[index] : 0.f;
    }
#pragma unroll
    for (const float x : loaded) total += x;
  }
  auto& by_warp = ptx::shared_memory<Shared>();
  by_warp[warp][common::lane()] = total;
  __syncthreads();
  if (warp > 0 || column >= sum.columns) return;
#pragma unroll
  for (int other = 1; other < kWarps; ++other) total += by_warp[other][common::lane()];
  sum.total.store(row, column, total);
}

DEVICE void run(const Call& call) {
  int block = blockIdx.x;
  Sum own = call.sums[0];
#pragma unroll
  for (int i = 1; i < kMostSums; ++i) {
    if (block < own.blocks) break;
    block -= own.blocks;
    own = call.sums[i];
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  add_up(own, block);
}

}  // namespace gdn::sum_partials
