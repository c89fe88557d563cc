// The context from what the blocks of sweep.cuh have left:
//
//     context_t = d^t (sum of the parts of q_t rho) + sum_{s < t} d^(t - s) (sum of dots[t,s]) v_s
//
// A block owns 256 columns of one token. Its 16 groups of 64 threads share out the parts, and then
// the earlier tokens, so that it waits for memory only a few times. All of it is float32.
#pragma once

#include "recurrent/decay.cuh"

namespace recurrent::finish {

constexpr int kQuads = 64, kGroups = 16, kMostTokens = 128;
constexpr int kThreads = kQuads * kGroups;

struct Shared {
  union {
    Quad dots[kThreads / 32][32];
    Quad sums[kGroups][kQuads];
  };
  float weights[kMostTokens];
};

template <class Config>
struct Call {
  View<const float, 5> parts, dots;  // as in sweep.cuh
  View<const typename Config::Element, 4> value;
  View<typename Config::Element, 4> context;
  Decay decay;
  int splits, dot_parts, heads, tokens, columns, unused;
};

// Of the quad at `place`, over every kStride-th part from `first` on.
template <int kStride>
DEVICE Quad add_parts(const float& place, i64 bytes_apart, int first, int parts) {
  const View<const Quad, 1> quads = {reinterpret_cast<const Quad*>(&place), {bytes_apart}};
  Quad sum = {};
  for (int start = first; start < parts; start += 4 * kStride) {
    Quad loaded[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (start + i * kStride < parts) loaded[i] = quads[start + i * kStride];
    }
#pragma unroll
    for (const Quad& x : loaded) add_scaled(sum, 1.f, x);
  }
  return sum;
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  auto& shared = ptx::shared_memory<Shared>();
  const u32 slabs = ceil_div(call.columns, 4 * kQuads), matrix = blockIdx.x / slabs / call.tokens;
  const int t = blockIdx.x / slabs % call.tokens, head = matrix % call.heads;
  const int batch = matrix / call.heads, quad = threadIdx.x % kQuads, group = threadIdx.x / kQuads;
  const int first = 4 * (blockIdx.x % slabs * kQuads + quad), warp = threadIdx.x / 32;
  const bool inside = first < call.columns;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const Quad recalled = add_parts<kGroups>(call.parts[0][batch][head][t][inside ? first : 0],
                                           call.parts.stride[0], group, call.splits);
  Quad sum = {};
  add_scaled(sum, call.decay.power(head, t), recalled);
  if (t > 0) {
    shared.dots[warp][lane()] =
        add_parts<kThreads / 32>(call.dots[0][batch][head][t][4 * lane()], call.dots.stride[0],
                                 warp, 4 * lane() < t ? call.dot_parts : 0);
    __syncthreads();
    if (const int s = threadIdx.x; s < t) {
      float dot = 0.f;
#pragma unroll
      for (const auto& dots : shared.dots) dot += dots[s / 4].at[s % 4];
      shared.weights[s] = call.decay.power(head, t - s) * dot;
    }
    __syncthreads();
#pragma unroll 4
    for (int s = group; s < t && inside; s += kGroups) {
      const common::WholeRow<const typename Config::Element> row = {
          call.value[batch][head][s].data};
      add_scaled(sum, shared.weights[s], common::load_quad(row, first, 0));
    }
  }
  shared.sums[group][quad] = sum;
  __syncthreads();
  if (group > 0 || !inside) return;
#pragma unroll
  for (int g = 1; g < kGroups; ++g) add_scaled(sum, 1.f, shared.sums[g][quad]);
  common::store_rounded(call.context[batch][head][t], first, call.columns, sum);
}

}  // namespace recurrent::finish
