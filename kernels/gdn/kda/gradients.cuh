// The end of the backward pass for a decay by channel. Given E, Z, the state S before a segment and
// the gradient dS after it (chunk.cuh), segments are independent. With c counted from the segment's
// start, Delta = beta E and dV = beta Z:
//
//     A = scale dO Delta^T  (s <= t)      B = -dV Delta^T  (s < t)      dbeta_t = Z_t . E_t
//     dq_t = e^c_t * scale S dO_t + sum_s e^(c_t - c_s) * A[t,s] k_s
//     dk_t = -e^c_t * S dV_t + sum_s e^(c_t - c_s) * B[t,s] k_s
//          + e^(c_last - c_t) * dS Delta_t + sum_u e^(c_u - c_t) * (A[u,t] q_u + B[u,t] k_u)
//
// A path is the term of dg that links one write of the state to one later read, in one channel. S
// counts as written before the segment, and dS as read after it. g_t decays the paths from a write
// before t to a read from t on, and dg_t sums just those, so that nothing cancels under any decay.
//
//     within.cuh   A, B and dbeta
//     across.cuh   dg, and one value head's dq and dk
//     finish.cuh   sums dq and dk over a key head's value heads, and takes them through
//     normalize_qk
#pragma once

#include "gdn/kda/chunk.cuh"
#include "ptx/pdl.cuh"

namespace gdn::kda {

// One value head's dq and dk for a segment.
template <class Config>
struct KeyGradients {
  Tile<Config> dq[kChunks][kKeyBlocks<Config>], dk[kChunks][kKeyBlocks<Config>];
};

template <class Config>
struct Gradients {
  View<typename Config::Element, 4> dq, dk;  // dense
  View<typename Config::Gate, 4> dg;
  View<typename Config::Beta, 3> dbeta;
  KeyGradients<Config>* unfinished;  // [segment index, value head]; null if finish.cuh has no work
};

}  // namespace gdn::kda
