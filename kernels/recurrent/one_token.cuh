// One token of recurrent attention, as in decoding: q rho, then rho = d (rho + q (x) v).
//
// All that counts is moving the state at full speed. A block owns 64 columns of a run of channels
// (sweep.cuh); a thread takes one quad of every 16th row, eight rows at a time. It is float32
// multiply-adds throughout.
#pragma once

#include "recurrent/sweep.cuh"

namespace recurrent::one_token {

constexpr int kQuads = 16, kRows = 16, kDepth = 8;
constexpr int kThreads = kQuads * kRows;

struct Shared {
  Quad sums[kRows][kQuads];
};

// With kWhole the states' rows are dense and aligned, and hold whole quads.
template <class Config, class Element>
DEVICE auto state_row(View<Element, 1> row) {
  if constexpr (Config::kWhole) {
    return common::WholeRow<Element>{row.data};
  } else {
    return row;
  }
}

template <class Config>
DEVICE void run(const Sweep<Config>& call) {
  const Slab<Config, 4 * kQuads> slab(call);
  const int quad = threadIdx.x % kQuads, row = threadIdx.x / kQuads;
  const int first = slab.first_column + 4 * quad;
  const int channels = first < call.columns ? slab.channels : 0;
  const auto query = call.query[slab.batch][slab.head][0];
  const auto state_in = slab.state_in();
  const auto state_out = slab.state_out();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const float decay = call.decay.heads.data ? call.decay.heads.load(slab.head) : 1.f;
  const Quad value = common::load_quad(call.value[slab.batch][slab.head][0], first, call.columns);
  Quad sum = {};
  for (int top = row; top < channels; top += kDepth * kRows) {
    // Loaded before any is stored: the compiler must assume that the two states overlap.
    Quad state[kDepth] = {};
    float q[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int l = min(top + i * kRows, channels - 1);
      q[i] = common::widen(query[slab.first_channel + l]);
      if (call.state_in.data && l == top + i * kRows) {
        state[i] = common::load_quad(state_row<Config>(state_in[l]), first, call.columns);
      }
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int l = top + i * kRows;
      if (l >= channels) break;
      add_scaled(sum, q[i], state[i]);
      add_scaled(state[i], q[i], value);
      Quad next = {};
      add_scaled(next, decay, state[i]);
      if (call.state_out.data) {
        common::store_quad(state_row<Config>(state_out[l]), first, call.columns, next);
      }
    }
  }

  auto& sums = ptx::shared_memory<Shared>().sums;
  sums[row][quad] = sum;
  __syncthreads();
  if (row > 0 || first >= call.columns) return;
#pragma unroll
  for (int r = 1; r < kRows; ++r) add_scaled(sum, 1.f, sums[r][quad]);
  reinterpret_cast<Quad&>(slab.part()[0][first]) = sum;
}

}  // namespace recurrent::one_token
