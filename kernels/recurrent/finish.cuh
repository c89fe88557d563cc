// Computes the context from the partial sums that the blocks of a sweep (sweep.cuh) have left:
//
//     context_t = d^t (sum of the parts of q_t rho) + sum_{s < t} d^(t - s) (sum of dots[t,s]) v_s
//
// A block owns 256 columns of one token. Its 16 groups of 64 threads divide the parts among them,
// and then the earlier tokens, so that the block waits for memory only a few times. Block barriers
// separate the sum of the dots, the weights made from it, and the sum over the groups. All
// arithmetic is float32, and the context is rounded once.
#pragma once

#include "recurrent/decay.cuh"

namespace recurrent::finish {

constexpr int kQuads = 64, kGroups = 16, kMaxTokens = 128;
constexpr int kThreads = kQuads * kGroups;

struct Shared {
  union {
    Quad dots[kThreads / 32][32];
    Quad sums[kGroups][kQuads];
  };
  float weights[kMaxTokens], state_decay;  // d^(t - s) q_t.q_s, and d^t
};

template <class Config>
struct Call {
  View<const float, 5> parts, dots;  // as in sweep.cuh
  View<const typename Config::Element, 4> value;
  View<typename Config::Element, 4> context;
  Decay decay;
  int splits, dot_parts, heads, tokens, columns, channels;
};

// Adds up one quad over every kStride-th part from `first` on, with four loads in flight.
// `in_part_0` is the quad's first element in part 0.
template <int kStride>
DEVICE Quad add_parts(const float& in_part_0, i64 bytes_apart, int first, int parts) {
  const View<const Quad, 1> quads = {reinterpret_cast<const Quad*>(&in_part_0), {bytes_apart}};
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
struct Position {
  const Call<Config>& call;
  int slab, t, head, batch, group, quad, first;

  DEVICE explicit Position(const Call<Config>& call) : call(call) {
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

  // Returns the group's share of q_t rho.
  DEVICE Quad recalled() const {
    return add_parts<kGroups>(call.parts[0][batch][head][t][first], call.parts.stride[0], group,
                              inside() ? call.splits : 0);
  }

  // Adds up the groups' sums and stores the context. It includes a block barrier.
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
  const Position<Config> position(call);
  const int t = position.t, s = threadIdx.x, warp = threadIdx.x / 32;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  // The first token has no earlier tokens, and d^0 = 1.
  if (t == 0) return position.store(position.recalled());

  const float power = s < t ? call.decay.power(position.head, t - s) : 0.f;
  shared.dots[warp][lane()] =
      add_parts<kThreads / 32>(call.dots[0][position.batch][position.head][t][4 * lane()],
                               call.dots.stride[0], warp, 4 * lane() < t ? call.dot_parts : 0);
  const Quad recalled = position.recalled();
  Quad values[kMaxTokens / kGroups] = {};
#pragma unroll
  for (int i = 0; i < kMaxTokens / kGroups; ++i) {
    const auto row = call.value[position.batch][position.head][i * kGroups + position.group];
    if (i * kGroups + position.group < t && position.inside()) {
      values[i] = common::load_quad(common::quads_of<true>(row), position.first, 0);
    }
  }
  __syncthreads();
  if (s < kMaxTokens) {
    float dot = 0.f;
#pragma unroll 8
    for (const auto& dots : shared.dots) dot += dots[s / 4].at[s % 4];
    shared.weights[s] = s < t ? power * dot : 0.f;
    if (s == 0) shared.state_decay = power;
  }
  __syncthreads();
  Quad sum = {};
  add_scaled(sum, shared.state_decay, recalled);
#pragma unroll
  for (int i = 0; i < kMaxTokens / kGroups; ++i)
    add_scaled(sum, shared.weights[i * kGroups + position.group], values[i]);
  position.store(sum);
}

}  // namespace recurrent::finish
