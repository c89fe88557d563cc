// Adds up, in a fixed order and in float32, the parts that the blocks of a sweep have left:
//
//     forward    context = (sum of the parts) / (sum of q + eps)
//     backward   dv = sum of the parts, and over the heads too if they share the value
//
// In the first `row_blocks` blocks, a thread owns eight columns of one token. Any further blocks
// add up the decay's gradient over the batch, with a thread for each channel of each head.
#pragma once

#include "rwkv8/sweep.cuh"

namespace rwkv8::combine {

constexpr int kThreads = 256;

template <class Config>
struct Call {
  View<const typename Config::Part, 5> parts;  // [split, batch, head, token, column]
  View<const float, 4> totals;                 // null for no division
  View<typename Config::Element, 4> out;
  View<const float, 3> decay_parts;  // [batch, head, channel]
  common::AnyFloats decay_gradient;
  int splits, heads_in_each, batches, heads, tokens, columns, channels, row_blocks;
};

template <class Config>
DEVICE void add_rows(const Call<Config>& call) {
  using Vector = common::Packed<typename Config::Part, 8>;
  const u32 vectors = ceil_div(call.columns, 8);
  const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x, line = index / vectors;
  const u32 matrix = line / call.tokens;
  const int first = 8 * (index - line * vectors), t = line - u64(matrix) * call.tokens;
  const int head = matrix % call.heads, batch = matrix / call.heads;
  if (batch >= call.batches) return;
  common::Quad sums[2] = {};
  float total = call.totals.data ? kEpsilon : 1.f;
  for (int h = head; h < head + call.heads_in_each; ++h) {
#pragma unroll 4
    for (int split = 0; split < call.splits; ++split) {
      const Vector part = *(const Vector*)(call.parts[split][batch][h][t].data + first);
      if (call.totals.data) total += call.totals[split][batch][h][t];
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4].at[i % 4] += part[i];
    }
  }
  const float inverse_total = 1.f / total;
#pragma unroll
  for (int b = 0; b < 2; ++b) {
#pragma unroll
    for (float& x : sums[b].at) x *= inverse_total;
    common::store_rounded(call.out[batch][head][t], first + 4 * b, call.columns, sums[b]);
  }
}

template <class Config>
DEVICE void add_batches(const Call<Config>& call) {
  const u32 block = blockIdx.x - call.row_blocks, each = ceil_div(call.channels, kThreads);
  const int head = block / each, channel = block % each * kThreads + threadIdx.x;
  if (channel >= call.channels) return;
  float sum = 0.f;
  for (int batch = 0; batch < call.batches; ++batch) sum += call.decay_parts[batch][head][channel];
  call.decay_gradient.store(head, channel, sum);
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  blockIdx.x < u32(call.row_blocks) ? add_rows(call) : add_batches(call);
}

}  // namespace rwkv8::combine
