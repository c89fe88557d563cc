// The chunk form on Hopper's tensor cores, in one kernel with no scratch memory. For a chunk of
// 64 tokens, with c the running sum of g and S the state before it:
//
//     N[t,s] = e^(c_t - c_s) k_t.k_s  (s < t)       P[t,s] = e^(c_t - c_s) q_t.k_s beta_s  (s <= t)
//     T = (I + N diag(beta))^-1                     E = T (V - e^c K S)
//     O = scale (e^c Q S + P E)                     S = e^c_last S + K^T e^(c_last - c) beta E
//
// Row t of E is the error v_t - k_t^T S of the token loop. sm80/prepared.cuh has the design for
// other cards and head sizes, and sm90/job.cuh the kernel's passes beside this one.
//
// A cluster of two blocks owns one head of one sequence at a time, 64 value columns each. In each:
//
//     warps 12-15    scan       hold S and walk the chunks               sm90/chain.cuh, scan.cuh
//     warps 8-11     prepare    T and P of every second chunk, for both  sm90/prepare.cuh
//     warp 4 or 5    gates      their c, beta and decay factors          sm90/assist.cuh
//     warp 6 or 7    inverter   the diagonal blocks of their T
//     warp 0 or 1    publisher  those results, into the other block      sm90/publish.cuh
//     warp 2         values     V in, O out                              sm90/transfer.cuh
//     warp 3         keys       half of each K and Q, for both blocks
//
// T and P do not depend on S, so they are computed beside the scan, up to three chunks ahead, and
// never leave the cluster. The roles from prepare to publisher are a team. They take tensor-core
// time from the scan, so where the card has room a third block, the helper, holds both teams and
// nothing else. sm90/shared.cuh lists who arrives at and waits on each barrier.
//
// The roles' loops together have 1,600 instructions, or 1,950 with norms. Near 2,000 they begin to
// evict each other from the instruction cache, so none is unrolled further than it must be.
//
// Sums and the carried S are float32. S, V - e^c K S, E, T and P are rounded to Element as
// operands, and T's blocks below the diagonal are built from Half operands.
#pragma once

#include "gdn/sm90/assist.cuh"
#include "gdn/sm90/prepare.cuh"
#include "gdn/sm90/publish.cuh"
#include "gdn/sm90/reverse.cuh"
#include "gdn/sm90/scan.cuh"
#include "gdn/sm90/transfer.cuh"
#include "ptx/registers.cuh"

namespace gdn::chunk_mma {

using namespace sm90;

constexpr int kThreads = 4 * kWarpgroup;

template <class Config>
using Scan = Choose<Config::kPass == Pass::kReverse, ReverseScan<Config>,
                    Choose<Config::kPass == Pass::kOutput, OutputScan<Config>, StateScan<Config>>>;

template <class Config>
DEVICE void run(const Call<Config>& call, const Schedule& schedule, const ptx::TensorMap& q,
                const ptx::TensorMap& k, const ptx::TensorMap& v, const ptx::TensorMap& out) {
  static_assert(Config::kKeySize == kHeadSize && Config::kValueSize == kHeadSize);
  using Cluster = sm90::Cluster<Config>;
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const Jobs<Config> jobs{call, schedule};
  // Numbered from the last warpgroup, which is slightly faster.
  const int group = 3 - common::warp() / 4, warp = common::warp() % 4;
  if (threadIdx.x == 0) shared.init_barriers();
  if (threadIdx.x == 32) ptx::prefetch_map(q), ptx::prefetch_map(k), ptx::prefetch_map(v);
  ptx::cluster_sync();
  schedule.concurrent ? ptx::follow_previous_kernel() : ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();  // only now, since the next one may run beside this one

  const bool helps = Cluster::is_helper();
  if (group == 0 && !helps) {
    ptx::grow_registers<232>();
    scan<Scan<Config>>(jobs, shared, warp);
  } else if (group <= 1) {
    ptx::grow_registers<160>();
    const int team = Config::kHasProducerBlock ? group % 2 : Cluster::rank();
    if (Cluster::is_home_of(team)) Preparation<Config>(call, shared, team, warp).run();
  } else if (group == 2) {
    ptx::shrink_registers<80>();
    // The inverter shares its scheduler with a preparing warp that has few blocks.
    if (const int team = warp % 2; Cluster::is_home_of(team)) {
      warp >= 2 ? invert_blocks(jobs, shared, team) : load_gates(jobs, shared, team);
    }
  } else {
    ptx::shrink_registers<40>();
    if (const int team = 1 - warp % 2; ptx::is_elected()) {
      if (warp < 2 && Cluster::is_home_of(team)) publish(jobs, shared, team);
      if (warp == 2 && !helps) move_values(jobs, shared, v, out);
      if (warp == 3 && !helps) load_keys(jobs, shared, q, k);
    }
  }
  // No block may leave while another can still reach into its shared memory.
  __syncwarp();
  ptx::cluster_sync();
  ptx::wait_for_previous_kernel();  // so that the next kernel's wait covers both
}

}  // namespace gdn::chunk_mma
