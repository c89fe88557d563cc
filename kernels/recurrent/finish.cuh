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
  float weights[kMostTokens], from_start;
};

template <class Config>
struct Call {
  View<const float, 5> parts, dots;  // as in sweep.cuh
  View<const typename Config::Element, 4> value;
  View<typename Config::Element, 4> context;
  Decay decay;
  int splits, dot_parts, heads, tokens, columns, channels;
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

// The block's token and columns, and the thread's group and quad.
template <class Config>
struct Place {
  const Call<Config>& call;
  int slab, t, head, batch, group, quad, first;

  DEVICE explicit Place(const Call<Config>& call) : call(call) {
    const u32 slabs = ceil_div(call.columns, 4 * kQuads), matrix = blockIdx.x / slabs / call.tokens;
    slab = blockIdx.x % slabs;
    t = blockIdx.x / slabs % call.tokens;
    head = matrix % call.heads;
    batch = matrix / call.heads;
    group = threadIdx.x / kQuads;
    quad = threadIdx.x % kQuads;
    first = 4 * (slab * kQuads + quad);
  }

  DEVICE bool inside() const { return first < call.columns; }

  // The group's share of what was read from the state.
  DEVICE Quad recalled() const {
    return add_parts<kGroups>(call.parts[0][batch][head][t][first], call.parts.stride[0], group,
                              inside() ? call.splits : 0);
  }

  // Adds up the groups' sums, behind a block barrier.
  DEVICE void store(Quad sum) const {
    auto& sums = ptx::shared_memory<Shared>().sums;
    sums[group][quad] = sum;
    __syncthreads();
    if (group > 0 || !inside()) return;
#pragma unroll
    for (int g = 1; g < kGroups; ++g) add_scaled(sum, 1.f, sums[g][quad]);
    common::store_rounded(call.context[batch][head][t], first, call.columns, sum);
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  auto& shared = ptx::shared_memory<Shared>();
  const Place<Config> place(call);
  const int t = place.t, s = threadIdx.x, warp = threadIdx.x / 32;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (t == 0) return place.store(place.recalled());

  const float power = s < t ? call.decay.power(place.head, t - s) : 0.f;
  shared.dots[warp][lane()] =
      add_parts<kThreads / 32>(call.dots[0][place.batch][place.head][t][4 * lane()],
                               call.dots.stride[0], warp, 4 * lane() < t ? call.dot_parts : 0);
  const Quad recalled = place.recalled();
  Quad values[kMostTokens / kGroups] = {};
#pragma unroll
  for (int i = 0; i < kMostTokens / kGroups; ++i) {
    const auto row = call.value[place.batch][place.head][i * kGroups + place.group];
    if (i * kGroups + place.group < t && place.inside()) {
      values[i] = common::load_quad(common::quads_of<true>(row), place.first, 0);
    }
  }
  __syncthreads();
  if (s < kMostTokens) {
    float dot = 0.f;
#pragma unroll 8
    for (const auto& dots : shared.dots) dot += dots[s / 4].at[s % 4];
    shared.weights[s] = s < t ? power * dot : 0.f;
    if (s == 0) shared.from_start = power;
  }
  __syncthreads();
  Quad sum = {};
  add_scaled(sum, shared.from_start, recalled);
#pragma unroll
  for (int i = 0; i < kMostTokens / kGroups; ++i)
    add_scaled(sum, shared.weights[i * kGroups + place.group], values[i]);
  place.store(sum);
}

}  // namespace recurrent::finish
