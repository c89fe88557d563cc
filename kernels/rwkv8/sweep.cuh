// What the three RWKV-8 kernels share. Each sweeps a state S [channel, column] through the tokens,
//
//     S = d S + k (x) x,     reading before each step its rows, c^T S, or its columns, S y.
//
//     kernel    direction   S            k       x   c            y
//     forward   forwards    rho          q       v   q / m
//     recall    forwards    rho          q       v                G
//     reverse   backwards   its gradient w / m   G   q            v        m = rho_norm + eps
//
// A block owns slabs of 32 channels, one after another, and takes the tokens in rounds of kChunks
// chunks of 16. Its warps switch between two roles, with a block barrier at each switch:
//
//     by channel (channel.cuh)   a warp has one chunk and a lane one channel: all that involves
//                                powers of d, and the pairs of tokens within the chunk
//     by column (patch.cuh)      a warp has 32 columns of S, and steps from chunk to chunk
//
// The first role leaves its operands in shared memory, where they are split into kPlanes bfloat16
// numbers (common/block.cuh), as S is when it is read. All else is float32.
#pragma once

#include "common/any_float.cuh"
#include "common/block.cuh"
#include "ptx/overlap.cuh"
#include "ptx/shared.cuh"

namespace rwkv8 {

using common::Accumulator;
using common::ceil_div;
using common::lane;
using common::View;

constexpr int kChunk = 16, kSlab = 32;
constexpr float kEpsilon = 1e-6f;

// A lane's channel at each step of a chunk, in the sweep's order.
using Steps = float[kChunk];

template <class Config>
constexpr int kWarps = Config::kChunks > Config::kPatches ? Config::kChunks : Config::kPatches;

// Packed by dragonrt/ops/rwkv8/launches.py.
template <class Config>
struct Sweep {
  View<const typename Config::Element, 4> query;  // [batch, head, token, channel]
  View<const typename Config::Element, 4> value;  // [batch, head, token, column]
  common::AnyFloats decay;                        // [head, channel]
  View<const float, 4> rho;                       // null for zeros, like every state
  View<const float, 3> rho_norm;
  int heads, tokens, channels, columns, splits, slabs;
};

// What `recall` leaves for `reverse`. Channels are padded to whole slabs.
struct Recalled {
  View<float, 4> p;      // rho G / m: [batch, head, token, channel]
  View<float, 4> norms;  // rho_norm before each chunk
  View<float, 4> sums;   // [batch, head, chunk, 32 slab + i]: a slab's sums of q, then of q p
};

template <class Config, bool kReverse = false>
struct Job {
  const Sweep<Config>& sweep;
  int split, head, batch, chunks, warp;

  DEVICE explicit Job(const Sweep<Config>& sweep) : sweep(sweep), warp(common::warp()) {
    split = blockIdx.x % sweep.splits;
    head = blockIdx.x / sweep.splits % sweep.heads;
    batch = blockIdx.x / sweep.splits / sweep.heads;
    chunks = ceil_div(sweep.tokens, kChunk);
  }

  DEVICE bool has_chunk() const {
    return Config::kChunks == kWarps<Config> || warp < Config::kChunks;
  }
  DEVICE bool has_patch() const {
    return Config::kPatches == kWarps<Config> || warp < Config::kPatches;
  }

  // Either way the chunks start at multiples of 16 tokens, so a reverse sweep may open with steps
  // that are no token. Those, and steps past the end, change nothing.
  DEVICE int token(int chunk, int step) const {
    return kReverse ? kChunk * (chunks - chunk) - 1 - step : kChunk * chunk + step;
  }
  DEVICE bool is_token(int chunk, int step) const {
    return u32(token(chunk, step)) < u32(sweep.tokens);
  }

  template <class Array>
  DEVICE auto own(const Array& array) const {
    return array[batch][head];
  }

  // Calls visit(slab, whether the block has had one before).
  template <class Visit>
  DEVICE void each_slab(Visit visit) const {
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    for (int slab = split; slab < sweep.slabs; slab += sweep.splits) {
      visit(slab, slab != split);
      __syncthreads();
    }
  }
};

}  // namespace rwkv8
