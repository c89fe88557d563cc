// The last kernel of the backward pass on Hopper. For each head, two passes of chunk_mma have
// stored E and Z = dV / beta of every token. For every segment of 128 tokens, they have also stored
// the state S before it and the gradient dS of the state after it. What remains needs no inverse,
// and the segments are independent. With c the running sum of g within the segment and
// D[t,s] = e^(c_t - c_s):
//
//     dq_t = scale (e^c_t S dO_t + sum_{s <= t} D[t,s] (dO_t.E_s) beta_s k_s)
//     dk_t = as_read_t + as_written_t
//     as_read_t    = -beta_t (e^c_t S Z_t + sum_{s < t} D[t,s] (Z_t.E_s) beta_s k_s)
//     as_written_t = beta_t (e^(c_last - c_t) dS E_t + scale sum_{u >= t} D[u,t] (E_t.dO_u) q_u
//                                                    - sum_{u > t} D[u,t] (E_t.Z_u) beta_u k_u)
//     dv_t = beta_t Z_t            dbeta_t = Z_t.E_t
//     dc_t = (q.dq + k.as_read - k.as_written)_t
//     dg_t = sum_{u >= t} dc_u + dS.(the state after the segment)
//
// The terms s = t and u = t cancel in dc, so they are left out of it.
//
// A block owns one segment of one key head at a time, and sums dq and dk over the value heads that
// read it. The warp roles are:
//
//     warps 0-7   consumers  all products, 64 tokens per warpgroup   sm90_backward/consumer.cuh
//     warp 8      heads      loads S, dS, E, Z and dO; stores dV     sm90_backward/transfer.cuh
//     warp 9      keys       loads Q and K; stores dQ and dK         sm90_backward/transfer.cuh
//     warp 10     gates      loads g and beta, and computes c        sm90_backward/transfer.cuh
//     warp 11     grad_g     sums dc into dg, and stores it          sm90_backward/transfer.cuh
//
// One head fills shared memory, so nothing is double-buffered. Instead the next head is prefetched
// into L2, and S and dS are used first, so that they can be replaced while the rest of the head
// runs. sm90_backward/shared.cuh lists who arrives at and waits on each barrier.
//
// Sums are float32. The weighted rows and the weighted dot products are rounded to Element. If
// that is Half, they carry the gains of sm90_backward/gains.cuh, and warp 11 stores dV.
#pragma once

#include "gdn/sm90_backward/consumer.cuh"
#include "gdn/sm90_backward/transfer.cuh"
#include "ptx/registers.cuh"

namespace gdn::sm90_backward {

constexpr int kThreads = 3 * kWarpgroup;

template <class Config>
DEVICE void run(const Call<Config>& call, const TensorMaps& tensor_maps) {
  auto& shared = ptx::shared_memory<Shared>();
  const int warp = common::warp();
  if (threadIdx.x == 0) shared.init_barriers<Config>();
  ptx::allow_next_kernel();
  __syncthreads();
  ptx::wait_for_previous_kernel();

  if (warp < kConsumerWarps) {
    ptx::grow_registers<kHasGains<Config> ? 224 : 232>();
    consume(call, shared, warp);
  } else {
    ptx::shrink_registers<kHasGains<Config> ? 56 : 40>();
    if (warp == 8 && ptx::is_elected()) move_heads(call, shared, tensor_maps);
    if (warp == 9 && ptx::is_elected()) move_keys(call, shared, tensor_maps);
    if (warp == 10) load_gates(call, shared);
    if (warp == 11) store_gate_gradients(call, shared);
  }
}

}  // namespace gdn::sm90_backward
