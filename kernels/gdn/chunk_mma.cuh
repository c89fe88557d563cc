// The chunk form on Hopper's tensor cores, in one kernel with no scratch memory. For a chunk of 64
// tokens, with c the running sum of g and S the state before the chunk:
//
//     N[t,s] = e^(c_t - c_s) k_t.k_s  (s < t)       P[t,s] = e^(c_t - c_s) q_t.k_s beta_s  (s <= t)
//     T = (I + N diag(beta))^-1                     E = T (V - e^c K S)
//     O = scale (e^c Q S + P E)                     S = e^c_last S + K^T e^(c_last - c) beta E
//
// Row t of E is the error v_t - k_t^T S of the token loop. This is the forward pass; sm90/job.cuh
// lists the kernel's other passes. sm80/prepared.cuh has the design for other cards and head sizes.
//
// A cluster of two blocks owns one head of one sequence at a time, and each block owns 64 of its
// value columns. The warp roles in each block are:
//
//     warps 12-15   scan       holds S and walks the chunks            sm90/chain.cuh, scan.cuh
//     warps 8-11    prepare    computes T and P of every second chunk  sm90/prepare.cuh
//     warp 4 or 5   gates      computes their c, beta and decays       sm90/auxiliary.cuh
//     warp 6 or 7   invert     inverts the diagonal blocks of their T  sm90/auxiliary.cuh
//     two of 4-7    measure    find the norms of their queries         sm90/auxiliary.cuh
//     warp 0 or 1   broadcast  copies the results to the other block   sm90/producer_broadcast.cuh
//     warp 2        values     loads V and stores O                    sm90/transfer.cuh
//     warp 3        keys       loads half of K and Q for both blocks   sm90/transfer.cuh
//
// The scan is the consumer, and the roles from prepare to broadcast form a producer group. The
// cluster's two groups take alternate chunks. T and P do not depend on S, so they are computed
// beside the scan, up to three chunks ahead, and never leave the cluster. The producers take
// tensor-core time from the scan, so if the card has SMs to spare, each group moves to a
// producer block of its own. Still more SMs take pieces with lead-ins (sm90/job.cuh).
// sm90/shared.cuh lists who arrives at and waits on each barrier.
//
// The roles' loops together have 1,600 instructions, or 1,850 with norms. Near 2,000 they begin to
// evict each other from the instruction cache, so none is unrolled further than it must be.
//
// Sums and the carried S are float32. S, V - e^c K S, E, T and P are rounded to Element as
// operands, and T's blocks below the diagonal are built from Half operands. If Element is Half, the
// operands carry the gains of gains.cuh, which add about 140 instructions to the scan's loop.
#pragma once

#include "gdn/sm90/auxiliary.cuh"
#include "gdn/sm90/prepare.cuh"
#include "gdn/sm90/producer_broadcast.cuh"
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
  // The roles are numbered from the last warpgroup, which is slightly faster than from the first.
  const int warpgroup = 3 - common::warp() / 4, warp = common::warp() % 4;
  if (threadIdx.x == 0) shared.init_barriers();
  if (threadIdx.x == 32)
    ptx::prefetch_tensor_map(q), ptx::prefetch_tensor_map(k), ptx::prefetch_tensor_map(v);
  ptx::cluster_sync();
  // Only the scan reads the states that a join writes, so the first chunks are prepared beside it.
  const bool waits = !schedule.concurrent && (warpgroup == 0 || !schedule.follows_join);
  waits ? ptx::wait_for_previous_kernel() : ptx::run_beside_previous_kernel();
  // PDL: if the next launch is concurrent, it starts without a wait of its own and relies on the
  // scan's wait above. So it may not be allowed to start any earlier. A join may start only at the
  // end, or its clusters would take the few SMs that are free, in several waves.
  constexpr bool kPrecedesJoin = Config::kPass == Pass::kTransitions;
  if (warpgroup == 0 && !kPrecedesJoin) ptx::allow_next_kernel();

  // Gains need more registers in the scan, which the auxiliary warps give up.
  constexpr int kMovedRegisters = !kHasGains<Config> ? 0 : Config::kPass == Pass::kReverse ? 16 : 8;
  const bool is_producer_block = Cluster::is_producer_block();
  if (warpgroup == 0) {
    ptx::grow_registers<232 + kMovedRegisters>();
    if (!is_producer_block) scan<Scan<Config>>(jobs, shared, warp);
  } else if (warpgroup == 1) {
    ptx::grow_registers<160>();
    const int group = Cluster::rank() % kProducerGroups;
    if (Cluster::hosts(group)) Preparation<Config>(jobs, shared, group, warp).run();
  } else if (warpgroup == 2) {
    ptx::shrink_registers<80 - kMovedRegisters>();
    // Warps 6 and 7 invert, since they share their schedulers with the preparing warps that have
    // the fewest blocks to work on.
    if (const int group = warp % 2; Cluster::hosts(group)) {
      warp >= 2 ? invert_blocks(jobs, shared, group) : load_gates(jobs, shared, group);
    } else if (kMeasuresQueries<Config> && Cluster::hosts(1 - group)) {
      measure_queries(jobs, shared, 1 - group, warp / 2);
    }
  } else {
    ptx::shrink_registers<40>();
    if (const int group = 1 - warp % 2; ptx::is_elected()) {
      if (warp < 2 && Cluster::hosts(group)) broadcast(jobs, shared, group);
      if (warp == 2 && !is_producer_block) move_values(jobs, shared, v, out);
      if (warp == 3 && !is_producer_block) load_keys(jobs, shared, q, k);
    }
  }
  // No block may exit while another can still access its shared memory.
  __syncwarp();
  ptx::cluster_sync();
  if constexpr (kPrecedesJoin) ptx::allow_next_kernel();
  // A concurrent launch has not waited yet. It does so here, so that the next kernel's wait covers
  // both launches.
  ptx::wait_for_previous_kernel();
}

}  // namespace gdn::chunk_mma
