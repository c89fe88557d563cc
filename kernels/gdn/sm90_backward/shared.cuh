// The arguments of segment_gradients, its work list, and its shared memory. Each barrier passes one
// buffer, once for each head or, for the keys, for each segment.
//
//     barrier        arrivals                                       waited on by
//     keys_loaded    keys warp + bytes of K                         products
//     queries_loaded keys warp + bytes of Q                         products
//     keys_done      each product thread, once dQ and dK are in     keys warp
//     states_loaded  heads warp + bytes of S and dS                 products
//     states_free    each product thread                            heads warp
//     outs_loaded    heads warp + bytes of dO; the gates warp's     products
//                    lanes; the slopes warp's, once it idles
//     outs_free      each product thread                            heads warp
//     errors_loaded  heads warp + bytes of E and Z                  products
//     grad_v_ready   each product thread, once Z has become dV      products, heads warp
//     errors_free    each product thread                            heads warp
//     slopes_ready   each product thread                            gates and slopes warps
#pragma once

#include "common/ring.cuh"
#include "gdn/chunk.cuh"
#include "gdn/sm90/job.cuh"

namespace gdn::sm90_backward {

using common::Tile;
using sm90::Checkpoint;
using sm90::kHeadSize;
using sm90::kSegment;
using sm90::kWarpgroup;

constexpr int kProductWarps = 8, kProductThreads = 32 * kProductWarps;

template <class Config>
struct Call {
  View<const typename Config::Gate, 3> g;  // [batch, token, head]
  View<const typename Config::Beta, 3> beta;
  View<typename Config::Gate, 3> grad_g;
  View<typename Config::Beta, 3> grad_beta;
  const Checkpoint *states, *grad_states;  // [place, head]
  Offsets offsets;
  ChunkIndex<kSegment> segment_index;
  int tokens, key_heads, value_heads;
  int cyclic_heads;
  float scale;
  u32 jobs;  // [place, key head]
};

struct TensorMaps {
  ptx::TensorMap q, k, error, grad_v, grad_out, grad_q, grad_k;  // grad_v holds Z at first
};

struct Segment {
  int place, key_head;
  int batch, first_token, tokens;
  int first_head, head_step, heads;  // the value heads that read the key head
  u32 number;                        // among the block's segments

  DEVICE int head(int i) const { return first_head + i * head_step; }
  DEVICE u32 item(int i) const { return number * heads + i; }

  // Of a [batch, token, head, ...] array.
  template <class Array>
  DEVICE auto select(const Array& array, int i) const {
    return array[batch].from(first_token).head(head(i));
  }
};

// The blocks stay, and take the segments in turn.
template <class Config, class Work>
DEVICE void each_segment(const Call<Config>& call, Work work) {
  Segment segment;
  segment.number = 0;
  segment.heads = call.value_heads / call.key_heads;
  segment.head_step = call.cyclic_heads ? call.key_heads : 1;
  for (u32 index = blockIdx.x; index < call.jobs; index += gridDim.x) {
    segment.place = index / call.key_heads;
    segment.key_head = index % call.key_heads;
    segment.first_head = call.cyclic_heads ? segment.key_head : segment.key_head * segment.heads;
    const int sequence = call.segment_index.sequence_at(call, segment.place);
    const int earlier_segments = segment.place - call.segment_index.first_of(call, sequence);
    const bool packed = call.offsets.data;
    const int start = packed ? call.offsets.load(sequence, 0, call.tokens) : 0;
    const int end = packed ? call.offsets.load(sequence + 1, start, call.tokens) : call.tokens;
    if (u32(earlier_segments) >= u32(common::ceil_div(end - start, kSegment))) continue;
    segment.batch = packed ? 0 : sequence;
    segment.first_token = start + earlier_segments * kSegment;
    segment.tokens = min(kSegment, end - segment.first_token);
    work(segment);
    ++segment.number;
  }
}

template <class Config, class Work>
DEVICE void each_head(const Call<Config>& call, Work work) {
  each_segment(call, [&](const Segment& segment) {
#pragma unroll 1
    for (int i = 0; i < segment.heads; ++i) work(segment, i);
  });
}

// 128 tokens of 128 channels: [which 64 tokens][which 64 channels].
using Rows = Tile[2][2];
using PerToken = common::ColumnVector<kSegment>;

struct Shared {
  Rows q, k;  // overwritten by their gradients
  Rows error, grad_v, grad_out;
  Checkpoint state, grad_state;
  PerToken log2_decay, beta;
  PerToken key_scale, query_scale;  // 1 / |k| and 1 / |q|, or zero for a row of zeros
  float slopes[kSegment];           // what each token adds to dg, its own and the earlier tokens'
  float carried[kProductWarps];     // parts of what the segment's end adds to every dg
  // The product warps have no registers for a Segment, and are told the little that they need.
  void* grad_beta;
  int tokens;
  int has_ended;  // published through states_loaded
  common::BarrierRing<1> keys_loaded, queries_loaded, keys_done, states_loaded, states_free;
  common::BarrierRing<1> outs_loaded, outs_free, errors_loaded, grad_v_ready, errors_free;
  common::BarrierRing<1> slopes_ready;

  DEVICE void init() {
    has_ended = false;
    ptx::mbarrier_init(keys_loaded[0], 1);
    ptx::mbarrier_init(queries_loaded[0], 1);
    ptx::mbarrier_init(keys_done[0], kProductThreads);
    ptx::mbarrier_init(states_loaded[0], 1);
    ptx::mbarrier_init(states_free[0], kProductThreads);
    ptx::mbarrier_init(outs_loaded[0], 1 + 2 * 32);
    ptx::mbarrier_init(outs_free[0], kProductThreads);
    ptx::mbarrier_init(errors_loaded[0], 1);
    ptx::mbarrier_init(grad_v_ready[0], kProductThreads);
    ptx::mbarrier_init(errors_free[0], kProductThreads);
    ptx::mbarrier_init(slopes_ready[0], kProductThreads);
    ptx::fence_mbarrier_init();
  }
};

}  // namespace gdn::sm90_backward
