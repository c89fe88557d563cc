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
// chunks of 16. Its warps have two roles:
//
//     kChunks warps    by channel (channel.cuh)   a warp has one chunk of each round and a lane one
//                                                 channel: the powers of d, and the pairs of tokens
//                                                 within the chunk
//     kPatches warps   by column (patch.cuh)      a warp has 32 columns of S, and steps from chunk
//                                                 to chunk
//
// While the second role is at one round, the first concludes the round before and prepares the one
// after, in the other half of shared memory. A block barrier ends each round. With kStages, each
// role copies its inputs to shared memory ahead of their use; otherwise it loads them to registers.
//
// Operands that are computed, S among them, are split into kLimbs bfloat16 numbers
// (common/block.cuh). Reading rows cancels nothing, and takes only kRowLimbs. All else is float32.
#pragma once

#include "common/any_float.cuh"
#include "common/block.cuh"
#include "ptx/barrier.cuh"
#include "ptx/pdl.cuh"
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
constexpr int kThreads = 32 * (Config::kChunks + Config::kPatches);

template <class Config>
struct Sweep {
  View<const typename Config::Element, 4> query;  // [batch, head, token, channel]
  View<const typename Config::Element, 4> value;  // [batch, head, token, column]
  common::AnyFloats decay;                        // [head, channel]
  View<const float, 4> rho;                       // null for zeros, like every state
  View<const float, 3> rho_norm;
  int heads, tokens, channels, columns, splits, slabs;
};

// What `recall` leaves for `reverse`, for one chunk of one slab; all but `sums` has a lane's
// channel.
struct Recalled {
  common::Quad p[kChunk / 4][kSlab];  // rho G / m
  float norm[kSlab];                  // rho_norm before the chunk
  float sums[2 * kChunk];             // over the slab, for each token: q, then q p
};

// And for one chunk of all slabs: v_i . G_j, with i and j counted from the chunk's last token.
struct Agreements {
  common::Quad at[kChunk * kChunk / 4];
};

// Through a shuffle, or addresses made from it would be worked out early and fill the registers.
template <class Number>
DEVICE Number anew(Number x) {
  return __shfl_sync(common::kAllLanes, x, lane());
}

// Or the compiler would work the address out again for every chunk.
template <class Element>
DEVICE Element* kept(Element* place) {
  ptx::walk(place, 0);
  return place;
}

template <class Config, bool kReverse = false>
struct Job {
  const Sweep<Config>& sweep;
  static constexpr int kDirection = kReverse ? -1 : 1;
  u32 head, batch;  // unsigned, or their upper halves would take registers
  int split, chunks;
  int warp;  // within its role

  DEVICE Job(const Sweep<Config>& sweep, int warp) : sweep(sweep), warp(anew(warp)) {
    const u32 block = anew(blockIdx.x);
    split = block % sweep.splits;
    head = block / sweep.splits % sweep.heads;
    batch = block / sweep.splits / sweep.heads;
    chunks = ceil_div(sweep.tokens, kChunk);
  }

  // Either way the chunks start at multiples of 16 tokens, so a reverse sweep may open with steps
  // that are no token. This padding, and steps past the end, change nothing.
  DEVICE int token(int chunk, int step) const {
    return kReverse ? kChunk * (chunks - chunk) - 1 - step : kChunk * chunk + step;
  }
  DEVICE bool is_token(int chunk, int step) const {
    return u32(token(chunk, step)) < u32(sweep.tokens);
  }
  DEVICE int padding(int chunk) const {
    const int last = token(chunk, kReverse ? 0 : kChunk - 1);
    return chunk < chunks ? max(last + 1 - sweep.tokens, 0) : kChunk;
  }

  template <class Array>
  DEVICE auto own(const Array& array) const {
    return array[batch][head];
  }

  // The head's first record, of so many for each chunk.
  template <class PreparedChunk>
  DEVICE PreparedChunk* records(PreparedChunk* all, int each) const {
    return kept(all + i64(batch * sweep.heads + head) * chunks * each);
  }
};

// Two rounds' worth of what passes between the roles.
template <class Config, class Chunk>
struct Chunks {
  Chunk ring[2 * Config::kChunks];

  DEVICE Chunk& operator[](u32 chunk) { return ring[chunk % (2 * Config::kChunks)]; }
};

// Each role is made anew for each slab, from (call, job, slab). ByChannel::prepare returns what
// ByChannel::conclude will need of the chunk. `finish` gets a new job, which frees registers until
// then.
template <class ByChannel, class ByColumn, class Config, bool kReverse, class Call>
DEVICE void run_roles(const Call& call) {
  constexpr int kChunks = Config::kChunks;
  const int warp = common::warp();
  const int split = blockIdx.x % call.sweep.splits;
  const auto end_round = [] { ptx::sync_threads<1, kThreads<Config>>(); };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  // Two loops, so that neither role keeps registers for the other's invariants.
  if (warp < kChunks) {
    for (int slab = split; slab < call.sweep.slabs; slab += call.sweep.splits) {
      const Job<Config, kReverse> job(call.sweep, warp);
      ByChannel role{call, job, slab};
      decltype(role.prepare(0)) older = {}, newer = {};
      for (int first = 0;; first += kChunks) {
        const int concluded = first - 2 * kChunks + warp;
        if (u32(concluded) < u32(job.chunks)) role.conclude(concluded, older);
        if (first - kChunks >= job.chunks) break;
        older = newer;
        if (first < job.chunks) newer = role.prepare(first + warp);
        end_round();
      }
      role.finish({call.sweep, warp});
      end_round();
    }
  } else {
    for (int slab = split; slab < call.sweep.slabs; slab += call.sweep.splits) {
      const Job<Config, kReverse> job(call.sweep, warp - kChunks);
      ByColumn role{call, job, slab};
      end_round();
      for (int chunk = 0; chunk < job.chunks; end_round()) {
        if (ByColumn::kUnrolls && chunk + kChunks <= job.chunks) {
#pragma unroll
          for (int i = 0; i < kChunks; ++i) role.step(chunk / kChunks * kChunks + i);
          chunk += kChunks;
          continue;
        }
#pragma unroll 1
        do role.step(chunk++);
        while (chunk % kChunks != 0 && chunk < job.chunks);
      }
      role.finish({call.sweep, job.warp});
      end_round();
    }
  }
}

}  // namespace rwkv8
