// What the three chunked RWKV-8 kernels share. Each sweeps a state S [channel, column] through the
// tokens, with a decay d for each channel and (x) the outer product:
//
//     S = d S + k (x) x
//
// Before each step it reads the state's rows, c^T S, or its columns, S y, or both:
//
//     kernel    direction   S                 k   x   c       y
//     forward   forwards    rho               q   v   q / m
//     recall    forwards    rho               q   v           G
//     reverse   backwards   gradient of rho   r   G   q       v
//
// G is the gradient of the context, m = rho_norm + eps, and r = q / (sum(q) + eps) / m. The code
// calls k the keys and c the readers.
//
// A block owns slabs of 32 channels, one after another. It takes the tokens in rounds, each of
// kChunks chunks of 16 tokens. Its warps have two roles:
//
//     kChunks channel warps   A warp has one chunk of each round, and a lane one channel. They
//     (channel.cuh)           compute the powers of d, and the pairs of tokens within the chunk.
//     kPatches column warps   A warp keeps a patch of S, 32 channels by 32 columns, in registers,
//     (patch.cuh)             and steps it from chunk to chunk.
//
// Shared memory holds two rounds. While the column warps work on one, the channel warps use the
// other half to conclude the round before and prepare the round after. With kStages > 0, each role
// copies its inputs to shared memory ahead of their use; otherwise it loads them into registers.
//
//     named barrier   who arrives and waits   when
//     1               all warps               at the end of each round and of each slab
//     2               the channel warps       in ChunkScan, once a round
//     3               all warps               in reverse.cuh, to add up the decay's gradient
//
// Computed operands, S among them, are split into kLimbs bfloat16 limbs (common/block.cuh). Reading
// rows involves no cancellation, so it takes only kRowLimbs. The parts of a result are rounded to
// Config::Part after each slab. Everything else is float32.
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
  View<const float, 4> rho;                       // null for zeros, as is any incoming state
  View<const float, 3> rho_norm;
  int heads, tokens, channels, columns, splits, slabs;
};

// What `recall` leaves for `reverse`, for one chunk of one slab. `p` and `norm` are indexed by the
// channel, that is, by the lane.
struct Recalled {
  common::Quad p[kChunk / 4][kSlab];  // rho G / m
  float norm[kSlab];                  // rho_norm before the chunk
  float sums[2 * kChunk];             // each token's sum over the slab of q, then of q p
};

// The dot products v_i . G_j of one chunk, which `recall` also leaves for `reverse`. They are the
// same for all slabs. i and j count from the chunk's last token.
struct Agreements {
  common::Quad at[kChunk * kChunk / 4];
};

// Returns x through a shuffle, which the compiler cannot see through. Otherwise it would compute
// the addresses that depend on x early, and they would fill the registers.
template <class Number>
DEVICE Number opaque(Number x) {
  return __shfl_sync(common::kAllLanes, x, lane());
}

// Keeps an address in registers. Otherwise the compiler would recompute it for every chunk.
template <class Element>
DEVICE Element* pinned(Element* address) {
  ptx::walk(address, 0);
  return address;
}

// A warp's share of the sweep: its head and split, and the mapping from steps to tokens.
template <class Config, bool kReverse = false>
struct Job {
  const Sweep<Config>& sweep;
  static constexpr int kDirection = kReverse ? -1 : 1;
  u32 head, batch;  // unsigned, since sign extensions would take registers
  int split, chunks;
  int warp;  // within its role

  DEVICE Job(const Sweep<Config>& sweep, int warp) : sweep(sweep), warp(opaque(warp)) {
    const u32 block = opaque(blockIdx.x);
    split = block % sweep.splits;
    head = block / sweep.splits % sweep.heads;
    batch = block / sweep.splits / sweep.heads;
    chunks = ceil_div(sweep.tokens, kChunk);
  }

  // Chunks start at multiples of 16 tokens in both directions, so a reverse sweep may begin with
  // steps that have no token. Such padding, like steps past the end, changes nothing.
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
  DEVICE auto head_slice(const Array& array) const {
    return array[batch][head];
  }

  // Returns the head's first entry in an array [batch, head, chunk, each].
  template <class Entry>
  DEVICE Entry* head_entries(Entry* all, int each) const {
    return pinned(all + i64(batch * sweep.heads + head) * chunks * each);
  }
};

// The ring buffer between the two roles. It holds the chunks of two rounds.
template <class Config, class Chunk>
struct Chunks {
  Chunk ring[2 * Config::kChunks];

  DEVICE Chunk& operator[](u32 chunk) { return ring[chunk % (2 * Config::kChunks)]; }
};

// Runs both roles over the block's slabs. A role is constructed for each slab from (call, job,
// slab). ChannelWarp::prepare returns what ChannelWarp::conclude will need for that chunk. `finish`
// gets a newly built Job, so that what only it needs takes no registers until then.
template <class ChannelWarp, class ColumnWarp, class Config, bool kReverse, class Call>
DEVICE void run_roles(const Call& call) {
  constexpr int kChunks = Config::kChunks;
  const int warp = common::warp();
  const int split = blockIdx.x % call.sweep.splits;
  const auto end_round = [] { ptx::sync_threads<1, kThreads<Config>>(); };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  // Each role has its own loop over the slabs, so that it keeps no registers for the other's
  // invariants.
  if (warp < kChunks) {
    for (int slab = split; slab < call.sweep.slabs; slab += call.sweep.splits) {
      const Job<Config, kReverse> job(call.sweep, warp);
      ChannelWarp role{call, job, slab};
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
      ColumnWarp role{call, job, slab};
      end_round();
      for (int chunk = 0; chunk < job.chunks; end_round()) {
        if (ColumnWarp::kUnrolls && chunk + kChunks <= job.chunks) {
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
