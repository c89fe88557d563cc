// The last kernel of the backward pass on Hopper. Two passes of chunk_mma have left, for each head,
// E and Z = dV / beta of every token and, for every segment of 128 tokens, the state S before it
// and the gradient dS of the state after it. What remains has no inverse and no order. With c the
// running sum of g within the segment and D[t,s] = e^(c_t - c_s):
//
//     dq_t = scale (e^c_t S dO_t + sum_{s <= t} D[t,s] (dO_t.E_s) beta_s k_s)
//     dk_t = as_read_t + as_written_t
//     as_read_t    = -beta_t (e^c_t S Z_t + sum_{s < t} D[t,s] (Z_t.E_s) beta_s k_s)
//     as_written_t = beta_t (e^(c_last - c_t) dS E_t + scale sum_{u >= t} D[u,t] (E_t.dO_u) q_u
//                                                    - sum_{u > t} D[u,t] (E_t.Z_u) beta_u k_u)
//     dv_t = beta_t Z_t            dbeta_t = Z_t.E_t
//     dg_t = sum_{u >= t} (q.dq + k.as_read - k.as_written)_u + dS.(the state after the segment)
//
// The terms s = t and u = t cancel in dg, so they are left out of it.
//
// A block owns one segment of one key head at a time, and sums dq and dk over its value heads:
//
//     warps 0-7   products  a warpgroup for each 64 tokens          sm90_backward/products.cuh
//     warp 8      heads     S, dS, E, Z, dO in, dV out              sm90_backward/transfer.cuh
//     warp 9      keys      Q and K in, dQ and dK out
//     warp 10     gates     c and beta in
//     warp 11     slopes    dg out
//
// One head fills shared memory, so the next one waits in L2, and the states are used first and
// replaced while the rest runs. sm90_backward/shared.cuh lists the barriers.
//
// Sums are float32. The weighted rows and the weighted dot products are rounded to Element.
#pragma once

#include "gdn/sm90_backward/products.cuh"
#include "gdn/sm90_backward/transfer.cuh"
#include "ptx/registers.cuh"

namespace gdn::sm90_backward {

constexpr int kThreads = 3 * kWarpgroup;

template <class Config>
DEVICE void run(const Call<Config>& call, const TensorMaps& maps) {
  auto& shared = ptx::shared_memory<Shared>();
  const int warp = common::warp();
  if (threadIdx.x == 0) shared.init();
  ptx::allow_next_kernel();
  __syncthreads();
  ptx::wait_for_previous_kernel();

  if (warp < kProductWarps) {
    ptx::grow_registers<232>();
    multiply(call, shared, warp);
  } else {
    ptx::shrink_registers<40>();
    if (warp == 8 && ptx::is_elected()) move_heads(call, shared, maps);
    if (warp == 9 && ptx::is_elected()) move_keys(call, shared, maps);
    if (warp == 10) load_gates(call, shared);
    if (warp == 11) store_gate_gradients(call, shared);
  }
}

}  // namespace gdn::sm90_backward
