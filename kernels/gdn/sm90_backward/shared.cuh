// The arguments of segment_gradients, its work list, and its shared memory. Each barrier guards a
// single buffer. Those of Q and K complete once per segment, and the others once per value head.
//
//     barrier          arrivals                                            waited on by
//     keys_full        keys thread + bytes of K                            consumers
//     queries_full     keys thread + bytes of Q                            consumers
//     grad_qk_full     each consumer thread, once dQ and dK are in place   keys thread
//     states_full      heads thread + bytes of S and dS                    consumers
//     states_empty     each consumer thread                                heads thread
//     grad_out_full    heads thread + bytes of dO; each lane of the gates  consumers
//                      warp; each lane of the grad_g warp, once done with
//                      the previous head
//     grad_out_empty   each consumer thread                                heads thread
//     errors_full      heads thread + bytes of E and Z                     consumers
//     grad_v_full      each consumer thread, once Z has become dV          consumers, heads thread
//     errors_empty     each consumer thread                                heads thread
//     grad_c_full      each consumer thread                                gates and grad_g warps
//
// With gains, Z does not become dV in shared memory, and the grad_g warp stores dV. That warp then
// waits on grad_v_full in place of the heads thread. Each of its lanes arrives at errors_empty and
// grad_c_full afterwards, which keeps Z, beta and the gains in place until it has read them.
#pragma once

#include "common/ring.cuh"
#include "gdn/chunk.cuh"
#include "gdn/sm90_backward/gains.cuh"

namespace gdn::sm90_backward {

using common::Tile;
using sm90::Checkpoint;
using sm90::kHeadSize;
using sm90::kSegment;
using sm90::kWarpgroup;

constexpr int kConsumerWarps = 8, kConsumerThreads = 32 * kConsumerWarps;

template <class Config>
struct Call {
  View<const typename Config::Gate, 3> g;  // [batch, token, head]
  View<const typename Config::Beta, 3> beta;
  View<typename Config::Gate, 3> grad_g;
  View<typename Config::Beta, 3> grad_beta;
  const sm90::CheckpointOf<Config>*states, *grad_states;  // [segment, head]
  Offsets offsets;
  ChunkIndex<kSegment> segment_index;
  int tokens, key_heads, value_heads;
  int cyclic_heads;
  float scale;
  u32 jobs;                                  // one for each [segment, key head]
  View<typename Config::Element, 4> grad_v;  // dense, aligned rows; used only with gains
};

struct TensorMaps {
  ptx::TensorMap q, k, error, grad_v, grad_out, grad_q, grad_k;  // grad_v holds Z at first
};

// One segment of one key head. `index` is the number that Call::segment_index gives it.
struct Segment {
  int index, key_head;
  int batch, first_token, tokens;
  int first_head, head_step, heads;  // the value heads that read the key head
  u32 number;                        // counts the block's earlier segments

  DEVICE int head(int i) const { return first_head + i * head_step; }
  DEVICE u32 item(int i) const { return number * heads + i; }

  // The segment's tokens of its value head i, in a [batch, token, head, ...] array.
  template <class Array>
  DEVICE auto select(const Array& array, int i) const {
    return array[batch].from(first_token).head(head(i));
  }
};

// The blocks are persistent and take the jobs round-robin. They skip the indices that packed
// sequences leave unused.
template <class Config, class Work>
DEVICE void each_segment(const Call<Config>& call, Work work) {
  Segment segment;
  segment.number = 0;
  segment.heads = call.value_heads / call.key_heads;
  segment.head_step = call.cyclic_heads ? call.key_heads : 1;
  for (u32 job = blockIdx.x; job < call.jobs; job += gridDim.x) {
    segment.index = job / call.key_heads;
    segment.key_head = job % call.key_heads;
    segment.first_head = call.cyclic_heads ? segment.key_head : segment.key_head * segment.heads;
    const int sequence = call.segment_index.sequence_at(call, segment.index);
    const int earlier_segments = segment.index - call.segment_index.first_of(call, sequence);
    const bool packed = call.offsets;
    const int start = packed ? call.offsets[sequence] : 0;
    const int end = packed ? call.offsets[sequence + 1] : call.tokens;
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
  float grad_c[kSegment];           // dc, which a token adds to its own dg and the earlier tokens'
  float end_term[kConsumerWarps];   // each warp's part of dS.(the state after the segment)
  // The consumers have no registers for a Segment, so the little that they need of it is passed
  // here.
  void* grad_beta;
  int tokens;
  int is_complete;  // sent through states_full when no segment is left
  common::BarrierRing<1> keys_full, queries_full, grad_qk_full, states_full, states_empty;
  common::BarrierRing<1> grad_out_full, grad_out_empty, errors_full, grad_v_full, errors_empty;
  common::BarrierRing<1> grad_c_full;
  HeadGains gains;  // used only with gains; arrives through grad_out_full

  template <class Config>
  DEVICE void init_barriers() {
    constexpr int kReaders = kConsumerThreads + (kHasGains<Config> ? 32 : 0);
    is_complete = false;
    ptx::mbarrier_init(keys_full[0], 1);
    ptx::mbarrier_init(queries_full[0], 1);
    ptx::mbarrier_init(grad_qk_full[0], kConsumerThreads);
    ptx::mbarrier_init(states_full[0], 1);
    ptx::mbarrier_init(states_empty[0], kConsumerThreads);
    ptx::mbarrier_init(grad_out_full[0], 1 + 2 * 32);
    ptx::mbarrier_init(grad_out_empty[0], kConsumerThreads);
    ptx::mbarrier_init(errors_full[0], 1);
    ptx::mbarrier_init(grad_v_full[0], kConsumerThreads);
    ptx::mbarrier_init(errors_empty[0], kReaders);
    ptx::mbarrier_init(grad_c_full[0], kReaders);
    ptx::fence_mbarrier_init();
  }
};

}  // namespace gdn::sm90_backward
