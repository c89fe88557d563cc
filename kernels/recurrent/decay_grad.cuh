// The gradient of the decay d. Every term of the recurrence is a power of d times a factor that
// does not depend on d, so the gradient is the sum of those factors times the powers' derivatives.
//
// Each head has rows of kSlots running sums in float32, at least one for each matrix. Within a
// launch a slot has one writer, which fixes the order without atomics. At the end, `total` adds up
// the slots.
#pragma once

#include "recurrent/decay.cuh"

namespace recurrent::decay_grad {

constexpr int kThreads = 256;
constexpr int kSlots = 256;

using Partials = View<float, 3>;  // [row, head, slot]

struct Shared {
  float warps[kThreads / 32];

  // Returns the sum over the block in thread 0. It includes a block barrier.
  DEVICE float sum(float x) {
    x = common::sum_lanes(x);
    if (lane() == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    return common::sum_lanes<kThreads / 32>(warps[threadIdx.x % (kThreads / 32)]);
  }
};

// With `blocks` blocks for each (batch, head), `accumulate` adds this to the partials:
//
//     sum over rows r of derivative(ramp(r)) * (sum over parts of x[part][r]) . y[r]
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
    const auto add = [&](auto x_row, auto y_row, int first) {
      const Quad x = common::load_quad(x_row, first, call.columns);
      const Quad y = common::load_quad(y_row, first, call.columns);
#pragma unroll
      for (int i = 0; i < 4; ++i) dot = fmaf(x.at[i], y.at[i], dot);
    };
    const auto x = call.x[0][batch][head][row];
    const auto y = call.y[batch][head][row];
    int first = 4 * lane();
    // Without the checks of each quad, four loads are under way at a time.
    if (call.parts == 1 && x.allows_quads() && y.allows_quads()) {
#pragma unroll 1
      for (; first + 4 * 32 + 4 <= call.columns; first += 8 * 32) {
        add(common::quads_of<true>(x), common::quads_of<true>(y), first);
        add(common::quads_of<true>(x), common::quads_of<true>(y), first + 4 * 32);
      }
    }
    for (; first < call.columns; first += 4 * 32) {
      for (int part = 0; part < call.parts; ++part) add(call.x[part][batch][head][row], y, first);
    }
    sum = fmaf(call.decay.derivative(head, call.ramp(row)), dot, sum);
  }
  sum = ptx::shared_memory<Shared>().sum(sum);
  if (threadIdx.x == 0) call.partials[batch][head][slot] += sum;
}

struct TotalCall {
  Partials partials;
  common::AnyFloats out;
  i64 batches;
};

// A block adds up one head's partials, over all slots and batches.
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
