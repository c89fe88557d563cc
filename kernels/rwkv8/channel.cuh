// Building blocks of the channel warps, where a warp has one chunk and a lane one channel.
// sweep.cuh describes the roles.
#pragma once

#include "rwkv8/sweep.cuh"

namespace rwkv8 {

// A dual number: a power of the decay d, or a weighted sum of powers, with its derivative by d.
struct Dual {
  float value, derivative = 0.f;

  DEVICE Dual decayed(float d) const { return {value * d, fmaf(derivative, d, value)}; }
  DEVICE Dual times(Dual x) const {
    return {value * x.value, fmaf(derivative, x.value, value * x.derivative)};
  }
};

template <class Job>
struct Channel {
  const Job& job;
  u32 index;
  bool inside;
  float decay;

  DEVICE Channel(const Job& job, int slab)
      : job(job), index(slab * kSlab + lane()), inside(index < u32(job.sweep.channels)) {
    decay = inside ? job.sweep.decay.load(job.head, index) : 0.f;
  }

  DEVICE float load_state(View<const float, 3> state) const {
    return state.data && inside ? job.head_slice(state)[index] : 0.f;
  }

  // Calls visit(step, power) with the decay from the chunk's start to each step, and returns the
  // decay of the entire chunk. The first `padding` steps have no token: their power is zero, and
  // the decay starts after them.
  template <class Visit>
  DEVICE Dual from_start(int padding, Visit visit) const {
    Dual power = {float(padding == 0)};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      visit(i, power);
      power = power.decayed(decay);
      if (padding == i + 1) power.value = 1.f;
    }
    return power;
  }

  // Like `from_start`, but goes backwards, with the decay from just after each step to the chunk's
  // end. Here the padding is the chunk's last steps.
  template <class Visit>
  DEVICE Dual to_end(int padding, Visit visit) const {
    return from_start(padding, [&](int i, Dual power) { visit(kChunk - 1 - i, power); });
  }
};

// Holds each lane's Steps in shared memory, to free its registers.
struct SharedSteps {
  common::Quad quads[kChunk / 4][kSlab];

  DEVICE void store(const Steps& x) {
#pragma unroll
    for (int i = 0; i < kChunk; i += 4) quads[i / 4][lane()] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
  }

  DEVICE void load(Steps& x) const {
#pragma unroll
    for (int j = 0; j < kChunk / 4; ++j) {
      const common::Quad quad = quads[j][lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) x[4 * j + i] = quad.at[i];
    }
  }
};

// Scans x = d x + term across the chunks of a round, with one x for each channel.
template <int kChunks>
struct ChunkScan {
  float decay[kChunks][kSlab], added[kChunks][kSlab];

  // Every channel warp calls this with its chunk's decay and the sum of its decayed terms. It
  // advances x to the end of the round, and returns the value that x had before the warp's chunk.
  DEVICE float scan(int warp, float chunk_decay, float chunk_sum, float& x) {
    decay[warp][lane()] = chunk_decay;
    added[warp][lane()] = chunk_sum;
    ptx::sync_threads<2, 32 * kChunks>();
    float before = x;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c == warp) before = x;
      x = fmaf(decay[c][lane()], x, added[c][lane()]);
    }
    return before;
  }
};

}  // namespace rwkv8
