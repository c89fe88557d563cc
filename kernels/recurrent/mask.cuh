// Applies the causal mask and the decay to a chunk's token-by-token products, which makes them
// operands of the next products. With G the gradient of the context, for s < t:
//
//     P[t,s] = d^(t - s) q_t.q_s          W[t,s] = W[s,t] = d^(t - s) G_t.v_s
//
// All other entries are zero. Only the backward pass computes W, and these terms' share of the
// decay's gradient.
//
// A block owns a 32 x 32 square of the lower triangle and its mirror image. It adds up the parts of
// the products in float32, and rounds P and W to Element. All arrays are padded to multiples of 32,
// and entries that the products left unwritten never reach a result.
#pragma once

#include "recurrent/decay_grad.cuh"

namespace recurrent::mask {

constexpr int kSide = 32;
constexpr int kThreads = decay_grad::kThreads;

struct Shared {
  float power[2 * kSide], derivative[2 * kSide];  // at 32 + row - column of the square
  float square[kSide][kSide + 1];
  decay_grad::Shared block;
};

template <class Config>
struct Call {
  View<const typename Config::Element, 5> queries;    // q.q: [part, batch, head, t, s]
  View<const typename Config::Element, 5> gradients;  // G.v
  View<typename Config::Element, 4> p, w;
  decay_grad::Partials partials;  // null for no decay
  Decay decay;
  int query_parts, gradient_parts, heads, tokens, squares;
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  auto& shared = ptx::shared_memory<Shared>();
  const int square = blockIdx.x % call.squares, matrix = blockIdx.x / call.squares;
  const int head = matrix % call.heads, batch = matrix / call.heads;
  int top = 0, left = square * kSide;
  for (; left > top; top += kSide) left -= top + kSide;
  const int r = threadIdx.x / 8, c = threadIdx.x % 8 * 4, t = top + r;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const auto add_parts = [&](View<const typename Config::Element, 5> parts, int count) {
    Quad sum = {};
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      add_scaled(sum, 1.f,
                 common::load_quad(common::quads_of<true>(parts[i][batch][head][t]), left + c, 0));
    }
    return sum;
  };
  const Quad dots = add_parts(call.queries, call.query_parts);
  if (threadIdx.x < 2 * kSide) {
    const int gap = top - left + threadIdx.x - kSide;
    shared.power[threadIdx.x] = call.decay.power(head, gap);
    if constexpr (Config::kBackward)
      shared.derivative[threadIdx.x] = call.decay.derivative(head, gap);
  }
  __syncthreads();
  const auto masked = [&](const Quad& x, const float* factors) {
    Quad weighted;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool unmasked = left + c + i < t && t < call.tokens;
      weighted.at[i] = unmasked ? x.at[i] * factors[kSide + r - c - i] : 0.f;
    }
    return weighted;
  };
  // Stores the square and its mirror image. On the diagonal they coincide, so they are added.
  const auto store = [&](auto target, const Quad& lower, Quad mirrored) {
    if (left == top) {
      add_scaled(mirrored, 1.f, lower);
    } else {
      common::store_rounded(common::quads_of<true>(target[batch][head][t]), left + c, 0, lower);
    }
    common::store_rounded(common::quads_of<true>(target[batch][head][left + r]), top + c, 0,
                          mirrored);
  };
  store(call.p, masked(dots, shared.power), {});
  if constexpr (Config::kBackward) {
    Quad gradients = add_parts(call.gradients, call.gradient_parts), transposed;
    const Quad lower = masked(gradients, shared.power);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      shared.square[r][c + i] = lower.at[i];
      gradients.at[i] *= dots.at[i];
    }
    const Quad terms = masked(gradients, shared.derivative);
    const float sum = shared.block.sum(terms.at[0] + terms.at[1] + terms.at[2] + terms.at[3]);
    if (threadIdx.x == 0 && call.partials.data) call.partials[batch][head][square] += sum;
    // The barrier in `block.sum` has made every thread's part of `square` visible.
#pragma unroll
    for (int i = 0; i < 4; ++i) transposed.at[i] = shared.square[c + i][r];
    store(call.w, lower, transposed);
  }
}

}  // namespace recurrent::mask
