// The parameters of one_token.cuh and fused_chunk.cuh, which sweep over the state: they read and
// write it once.
//
// The channels are cut into `splits` runs of `run` channels. A block owns a slab of the state: some
// columns of one run. It leaves its share of q rho in `parts`, and finish.cuh adds the shares in a
// fixed order.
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

// The block's slab. Its index varies fastest with blockIdx, so that blocks which read the same
// queries run together. Call is a Sweep, or has its sizes as long_sweep.cuh does.
template <class Call, int kColumns>
struct Slab {
  const Call& call;
  int slabs, slab, split, head, batch;
  int first_column, first_channel, channels;

  DEVICE explicit Slab(const Call& call) : call(call) {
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
