// The decay's gradient. Every term of the recurrence is a power of d times something free of d, so
// the gradient is the sum of the powers' slopes times those things.
//
// Each matrix has a row of kSlots running sums, and each block adds to a slot of its own, launch
// after launch. That fixes the order without atomics. `total` adds the partials up at the end.
#pragma once

#include "recurrent/decay.cuh"

namespace recurrent::decay_grad {

constexpr int kThreads = 256;
constexpr int kSlots = 256;

using Partials = View<float, 3>;  // [batch, head, slot]

struct Shared {
  float warps[kThreads / 32];

  // The sum over the block, in thread 0.
  DEVICE float sum(float x) {
    x = common::sum_lanes(x);
    if (lane() == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    return common::sum_lanes<kThreads / 32>(warps[threadIdx.x % (kThreads / 32)]);
  }
};

// Adds sum_r slope(ramp(r)) (sum over parts of x[part][r]) . y[r], in `blocks` blocks a matrix.
template <class Config>
struct Call {
  View<const typename Config::Source, 5> x;  // [part, batch, head, row, column]
  View<const typename Config::Element, 4> y;
  Partials partials;
  Decay decay;
  Ramp ramp;
  int parts, heads, rows, columns, blocks;
};

template <class Config>
DEVICE void accumulate(const Call<Config>& call) {
  constexpr int kWarps = kThreads / 32;
  const int slot = blockIdx.x % call.blocks, matrix = blockIdx.x / call.blocks;
  const int head = matrix % call.heads, batch = matrix / call.heads;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  float sum = 0.f;
  for (int row = slot * kWarps + common::warp(); row < call.rows; row += call.blocks * kWarps) {
    float dot = 0.f;
    for (int first = 4 * lane(); first < call.columns; first += 4 * 32) {
      const Quad y = common::load_quad(call.y[batch][head][row], first, call.columns);
      for (int part = 0; part < call.parts; ++part) {
        const Quad x = common::load_quad(call.x[part][batch][head][row], first, call.columns);
#pragma unroll
        for (int i = 0; i < 4; ++i) dot = fmaf(x.at[i], y.at[i], dot);
      }
    }
    sum = fmaf(call.decay.slope(head, call.ramp(row)), dot, sum);
  }
  sum = ptx::shared_memory<Shared>().sum(sum);
  if (threadIdx.x == 0) call.partials[batch][head][slot] += sum;
}

struct TotalCall {
  Partials partials;
  common::AnyFloats out;
  i64 batches;
};

// A block for each head.
DEVICE void total(const TotalCall& call) {
  static_assert(kSlots == kThreads);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  float sum = 0.f;
  for (i64 batch = 0; batch < call.batches; ++batch)
    sum += call.partials[batch][blockIdx.x][threadIdx.x];
  sum = ptx::shared_memory<Shared>().sum(sum);
  if (threadIdx.x == 0) call.out.store(blockIdx.x, 0, sum);
}

}  // namespace recurrent::decay_grad
