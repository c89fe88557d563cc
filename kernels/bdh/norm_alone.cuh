// One of norms.cuh as a launch of its own, where no product carries it. A warp owns a row, and
// there is no barrier.
#pragma once

#include "bdh/norms.cuh"
#include "ptx/pdl.cuh"

namespace bdh::norm_alone {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

template <class Norm>
DEVICE void run(const Norm& norm) {
  const u32 index = blockIdx.x * kWarps + common::warp(), rows = norm.extent.rows;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (index < rows * norm.extent.heads) apply_norm<1>(norm, index / rows, index % rows, rows);
}

}  // namespace bdh::norm_alone
