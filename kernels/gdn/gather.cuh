// Copies q, k or v into the dense 16-bit rows that chunk_mma loads, and pads each row with zeros to
// a multiple of eight elements. float32 input is rounded on the way.
//
// A block owns 32 tokens of 128 channels of one head. If the tokens have a smaller stride than the
// channels, as in a transposed projection, it reads along the tokens so that the loads coalesce,
// and transposes the tile through shared memory with one barrier.
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"
#include "ptx/shared.cuh"

namespace gdn::gather {

using common::lane;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kTokens = 32;
constexpr int kChannels = 128;

struct Shared {
  float tile[kTokens][kChannels + 1];  // an odd pitch, so that a column touches every bank
};

template <class Config>
struct Call {
  common::View<const typename Config::Source, 4> source;  // [batch, token, head, channel]
  common::View<typename Config::Target, 4> target;
  int tokens, heads, size;
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kEach = kTokens / kWarps;
  const u32 token_tiles = common::ceil_div(call.tokens, kTokens);
  const u32 slabs = common::ceil_div(call.size, kChannels), index = blockIdx.x / slabs;
  const int head = index % call.heads, batch = index / call.heads / token_tiles;
  const int first_token = index / call.heads % token_tiles * kTokens,
            first_channel = blockIdx.x % slabs * kChannels;
  const int first = first_channel + 4 * lane(), padded_size = 8 * common::ceil_div(call.size, 8);
  const int tokens = min(kTokens, call.tokens - first_token), warp = common::warp();
  const auto source = call.source[batch].from(first_token).head(head);
  const auto target = call.target[batch].from(first_token).head(head);

  common::Quad quads[kEach];
  if (llabs(source.stride[0]) < llabs(source.stride[1])) {
    auto& tile = ptx::shared_memory<Shared>().tile;
#pragma unroll
    for (int i = 0; i < kChannels / kWarps; ++i) {
      const int channel = kWarps * i + warp;
      const float x =
          source.head(min(first_channel + channel, call.size - 1)).load_padded(lane(), tokens);
      tile[lane()][channel] = first_channel + channel < call.size ? x : 0.f;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kEach; ++i) {
      quads[i / 4].at[i % 4] = tile[i / 4 * kWarps + warp][4 * lane() + i % 4];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      // Past the end the last row is read again, which keeps the loads free of branches.
      quads[i] = common::load_quad(source[min(kWarps * i + warp, tokens - 1)], first, call.size);
    }
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int t = kWarps * i + warp;
    if (t < tokens) common::store_rounded(target[t], first, padded_size, quads[i]);
  }
}

}  // namespace gdn::gather
