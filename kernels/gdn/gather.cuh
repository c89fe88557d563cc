// Copies q, k or v into the dense 16-bit rows that TMA can load, rounding float32 on the way.
//
// A block owns 32 tokens of one head. Where tokens lie closer together than channels, as in a
// transposed projection, it reads along the tokens and turns the tile in shared memory.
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
  int tokens, heads;
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kEach = kTokens / kWarps;
  const u32 runs = common::ceil_div(call.tokens, kTokens);
  const int head = blockIdx.x % call.heads, batch = blockIdx.x / call.heads / runs;
  const int first_token = blockIdx.x / call.heads % runs * kTokens;
  const int tokens = min(kTokens, call.tokens - first_token), warp = common::warp();
  const auto source = call.source[batch].from(first_token).head(head);
  const auto target = call.target[batch].from(first_token).head(head);

  common::Quad quads[kEach];
  if (llabs(source.stride[0]) < llabs(source.stride[1])) {
    auto& tile = ptx::shared_memory<Shared>().tile;
#pragma unroll
    for (int i = 0; i < kChannels / kWarps; ++i) {
      const int channel = kWarps * i + warp;
      tile[lane()][channel] = source.head(channel).load_padded(lane(), tokens);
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
      quads[i] =
          common::load_quad(source[min(kWarps * i + warp, tokens - 1)], 4 * lane(), kChannels);
    }
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int t = kWarps * i + warp;
    if (t < tokens) common::store_rounded(target[t], 4 * lane(), kChannels, quads[i]);
  }
}

}  // namespace gdn::gather
