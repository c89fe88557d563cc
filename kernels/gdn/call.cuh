// The arguments of the gated delta rule's forward kernels, and the part that one block owns.
//
// For each value head, with state S [key, value], the token loop is:
//
//     S = exp(g) S        delta = beta (v - k^T S)        S += k (x) delta        o = scale q^T S
//
// With kByChannel, g has an entry for each key channel, which decays that row of S.
//
// A Config gives the types Element, Gate, Beta and Output, and the constants kKeySize, kValueSize,
// kNormalize, kByChannel and kRouted (problem.j2).
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"

namespace gdn {

using common::lane;
using common::narrow;
using common::View;
using common::widen;

// The first token of each packed sequence, and the end of the last, as read_offsets.cuh leaves
// them. It is null when each batch row is one sequence.
using Offsets = const int*;

// Where one sequence's states lie, as pool/route.cuh finds them. Either may be null.
struct Route {
  const float* state_in;
  float* state_out;
};

template <class Config>
struct Call {
  View<const typename Config::Element, 4> q, k, v;  // [batch, token, head, channel]
  View<const typename Config::Gate, Config::kByChannel ? 4 : 3> g;
  View<const typename Config::Beta, 3> beta;  // [batch, token, head]
  View<typename Config::Output, 4> out;
  View<const float, 4> state_in;  // [sequence, head, key, value]; null for zeros
  View<float, 4> state_out;       // null when unwanted
  Offsets offsets;
  int tokens, key_heads, value_heads;
  int cyclic_heads;
  float scale;
  const Route* routes;  // [sequence]; with kRouted, the states' views give only their strides
};

// The states' views as one sequence sees them.
template <class Config>
DEVICE View<const float, 4> states_in(const Call<Config>& call, int sequence) {
  View<const float, 4> states = call.state_in;
  if constexpr (Config::kRouted) states.data = call.routes[sequence].state_in, states.stride[0] = 0;
  return states;
}

template <class Config>
DEVICE View<float, 4> states_out(const Call<Config>& call, int sequence) {
  View<float, 4> states = call.state_out;
  if constexpr (Config::kRouted)
    states.data = call.routes[sequence].state_out, states.stride[0] = 0;
  return states;
}

DEVICE float inverse_norm(float sum_of_squares) { return rsqrtf(sum_of_squares + 1e-6f); }

// Value heads share key heads either cyclically or in consecutive groups.
template <class AnyCall>
DEVICE int key_head_of(const AnyCall& call, int head) {
  return call.cyclic_heads ? head % call.key_heads : head / (call.value_heads / call.key_heads);
}

// A block's work: one slab of kColumns value columns of one head of one sequence. Columns of the
// state never mix, so slabs are independent. Blocks count slabs fastest, then heads and sequences.
template <class Config, int kColumns>
struct Job {
  static constexpr int kSlabs = common::ceil_div(Config::kValueSize, kColumns);
  static constexpr int kValueReach = kSlabs * kColumns;  // kValueSize with the last slab's padding

  const Call<Config>& call;
  int sequence, batch, head, key_head;
  int first_column;
  int first_token, length;

  DEVICE explicit Job(const Call<Config>& call, u32 index = blockIdx.x)
      : Job(call, index / kSlabs / call.value_heads, index / kSlabs % call.value_heads,
            index % kSlabs * kColumns) {}

  DEVICE Job(const Call<Config>& call, int sequence, int head, int first_column)
      : call(call), sequence(sequence), head(head), first_column(first_column) {
    key_head = key_head_of(call, head);
    if (call.offsets) {
      batch = 0;
      first_token = call.offsets[sequence];
      length = call.offsets[sequence + 1] - first_token;
    } else {
      batch = sequence;
      first_token = 0;
      length = call.tokens;
    }
  }

  // These views are indexed by the token within the sequence, then by channel.
  DEVICE auto q() const { return select(call.q, key_head); }
  DEVICE auto k() const { return select(call.k, key_head); }
  DEVICE auto v() const { return select(call.v, head); }
  DEVICE auto g() const { return select(call.g, head); }
  DEVICE auto beta() const { return select(call.beta, head); }
  DEVICE auto out() const { return select(call.out, head); }

  // each(visit) must call visit(row, column, float& x) for the thread's elements of the state, with
  // row < kRows. Elements outside the head load as zeros and are not stored.
  template <int kRows, class Each>
  DEVICE void load_state(Each each) const {
    const auto states = states_in(call, sequence);
    if (!states.data) return each([](int, int, float& x) { x = 0.f; });
    const auto state = states[sequence][head];
    each([&](int row, int column, float& x) {
      x = inside<kRows>(row, column) ? state[row][column] : 0.f;
    });
  }

  template <int kRows, class Each>
  DEVICE void store_state(Each each) const {
    const auto states = states_out(call, sequence);
    if (!states.data) return;
    const auto state = states[sequence][head];
    each([&](int row, int column, float& x) {
      if (inside<kRows>(row, column)) state[row][column] = x;
    });
  }

  DEVICE static bool has_column(int column) {
    return kValueReach == Config::kValueSize || column < Config::kValueSize;
  }

  template <class Array>
  DEVICE auto select(const Array& array, int which_head) const {
    return array[batch].from(first_token).head(which_head);
  }

 private:
  template <int kRows>
  DEVICE static bool inside(int row, int column) {
    return (kRows == Config::kKeySize || row < Config::kKeySize) && has_column(column);
  }
};

}  // namespace gdn
