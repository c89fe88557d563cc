// What the kernels are given that read and write the state once: one_token and fused_chunk.
//
// A block owns a slab of the state: some columns, and one split's run of channels. It leaves its
// share of q rho in `parts`, and finish.cuh adds those up in a fixed order.
#pragma once

#include "recurrent/decay.cuh"

namespace recurrent {

template <class Config>
struct Sweep {
  View<const typename Config::Element, 4> query, value;  // [batch, head, token, channel or column]
  View<const float, 4> state_in;                         // null for zeros
  View<float, 4> state_out;                              // null when unwanted
  View<float, 5> parts;                                  // [split, batch, head, token, column]
  View<float, 5> dots;                                   // q.q: [block, batch, head, t, s]
  Decay decay;
  int heads, tokens, channels, columns, splits, run;
};

// Blocks count slabs fastest, so that those which read the same queries run together.
template <class Config, int kColumns>
struct Slab {
  const Sweep<Config>& call;
  int slabs, slab, split, head, batch;
  int first_column, first_channel, channels;

  DEVICE explicit Slab(const Sweep<Config>& call) : call(call) {
    slabs = ceil_div(call.columns, kColumns);
    slab = blockIdx.x % slabs;
    split = blockIdx.x / slabs % call.splits;
    head = blockIdx.x / slabs / call.splits % call.heads;
    batch = blockIdx.x / slabs / call.splits / call.heads;
    first_column = slab * kColumns;
    first_channel = split * call.run;
    channels = min(call.run, call.channels - first_channel);
  }

  DEVICE auto state_in() const { return call.state_in[batch][head].from(first_channel); }
  DEVICE auto state_out() const { return call.state_out[batch][head].from(first_channel); }
  DEVICE auto part() const { return call.parts[split][batch][head]; }
};

}  // namespace recurrent
