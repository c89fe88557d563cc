// The chunk form on Hopper's tensor cores, in one kernel with no scratch memory. For a chunk of
// 64 tokens, with c the running sum of g and S the state before it:
//
//     A[t,s] = beta_t e^(c_t - c_s) k_t.k_s  (s < t)      P[t,s] = e^(c_t - c_s) q_t.k_s  (s <= t)
//     M = (I + A)^-1 diag(beta)                           Delta = M (V - e^c K S)
//     O = scale (e^c Q S + P Delta)                       S = e^c_last S + K^T e^(c_last - c) Delta
//
// ampere/record.cuh has the design for other cards and head sizes.
//
// A cluster of two blocks owns one head of one sequence, 64 value columns each. In each block:
//
//     warps 0-3   scan      hold S and walk the chunks               hopper/scan.cuh
//     warps 4-7   prepare   M and P of every second chunk, for both  hopper/prepare.cuh
//     warp 8      keys      half of each K and Q, for both blocks    hopper/transfer.cuh
//     warp 9      values    V in, O out
//     warp 10     gates     c and beta of the chunks prepared here
//
// M and P do not depend on S, so they are computed beside the scan, up to three chunks ahead, and
// never leave the cluster. hopper/shared.cuh lists who arrives at and waits on each barrier.
//
// Sums and the carried S are float32. S, V - e^c K S, Delta, M and P are rounded to Element as
// operands, and the inverse is built from Half operands.
#pragma once

#include "gdn/hopper/prepare.cuh"
#include "gdn/hopper/scan.cuh"
#include "gdn/hopper/transfer.cuh"
#include "ptx/registers.cuh"

namespace gdn::chunk_mma {

using hopper::kBlocks;
using hopper::Shared;

constexpr int kThreads = 3 * hopper::kWarpgroup;

template <class Config>
DEVICE void run(const Call<Config>& call, const ptx::TensorMap& q, const ptx::TensorMap& k,
                const ptx::TensorMap& v, const ptx::TensorMap& out) {
  static_assert(Config::kKeySize == 128 && Config::kValueSize == 128);
  auto& shared = ptx::shared_memory<Shared>();
  const hopper::Job<Config> job(call);
  const int warp = common::warp();
  if (threadIdx.x == 0) shared.init_barriers();
  ptx::cluster_sync();

  if (warp < 4) {
    ptx::grow_registers<248>();
    hopper::scan(job, shared, warp);
  } else if (warp < 8) {
    ptx::grow_registers<200>();
    hopper::prepare(job, shared, warp - 4);
  } else {
    ptx::shrink_registers<56>();
    if (warp == 8 && lane() == 0) hopper::load_keys(job, shared, q, k);
    if (warp == 9 && lane() == 0) hopper::move_values(job, shared, v, out);
    if (warp == 10) hopper::load_gates(job, shared);
  }
  // Neither block may leave while the other can still reach into its shared memory.
  __syncwarp();
  ptx::cluster_sync();
}

}  // namespace gdn::chunk_mma
