// The three warps of chunk_mma that move data between device memory and shared memory.
#pragma once

#include "gdn/hopper/shared.cuh"
#include "ptx/tma.cuh"

namespace gdn::hopper {

// A stage is free for too short a time to hide device memory's latency, but not L2's.
constexpr int kPrefetchChunks = 2;

// The tensor maps have the axes [channel, head, row, end, batch], where `row` runs over a window
// of 64 tokens that stops just before token `end`. A chunk of n tokens starts at row 64 - n, so
// the rest of its box hangs over the window's edge: it is loaded as zeros and not stored. That is
// all the masking that ragged and packed sequences need, and it keeps a neighbour's NaN out.
template <class Config>
DEVICE ptx::Corner corner_of(const Job<Config>& job, int head, int chunk) {
  const int tokens = min(kChunk, job.length - chunk * kChunk);
  const int end = job.first_token + chunk * kChunk + tokens;
  return {{job.first_column, head, kChunk - tokens, end, job.batch}};
}

template <class Config>
DEVICE void load_keys(const Job<Config>& job, Shared& shared, const ptx::TensorMap& q,
                      const ptx::TensorMap& k) {
  constexpr u16 kBothBlocks = 0b11;
  const int chunks = chunk_count(job);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    Stage& stage = shared.stage(chunk);
    ptx::Mbarrier& loaded = shared.keys_loaded[chunk];
    const ptx::Corner corner = corner_of(job, job.key_head, chunk);
    shared.stage_free.wait_for_predecessor(chunk);
    ptx::arrive_expecting(loaded, sizeof(stage.k) + sizeof(stage.q));
    ptx::multicast_box(&stage.k[rank()], k, corner, loaded, kBothBlocks);
    ptx::multicast_box(&stage.q[rank()], q, corner, loaded, kBothBlocks);
    const int later = chunk + kPrefetchChunks;
    if (kStages <= later && later < chunks) {
      ptx::prefetch_box(k, corner_of(job, job.key_head, later));
      ptx::prefetch_box(q, corner_of(job, job.key_head, later));
    }
  }
}

template <class Config>
DEVICE void move_values(const Job<Config>& job, Shared& shared, const ptx::TensorMap& v,
                        const ptx::TensorMap& out) {
  const int chunks = chunk_count(job);
  for (int chunk = 0; chunk < chunks + kValueSlots; ++chunk) {
    Tile& tile = shared.values_of(chunk);
    const int finished = chunk - kValueSlots;
    if (finished >= 0) {
      shared.output_ready.wait(finished);
      if constexpr (Config::kTiledOutput) {
        ptx::store_box(out, corner_of(job, job.head, finished), &tile);
        ptx::wait_stores_read();
      }
    }
    if (chunk < chunks) {
      ptx::arrive_expecting(shared.values_loaded[chunk], sizeof(tile));
      ptx::load_box(&tile, v, corner_of(job, job.head, chunk), shared.values_loaded[chunk]);
    }
  }
}

// Lane l takes tokens 2l and 2l + 1. Those past the end get g = 0 and beta = 0.
template <class Config>
DEVICE void load_gates(const Job<Config>& job, Shared& shared) {
  const auto g = job.g();
  const auto beta = job.beta();
  const int chunks = chunk_count(job), t = 2 * lane();
  for (int chunk = rank(); chunk < chunks; chunk += kBlocks) {
    const int token = chunk * kChunk + t;
    const float even_gate = g.load_padded(token, job.length);
    const float odd_gate = g.load_padded(token + 1, job.length);
    const float even_beta = beta.load_padded(token, job.length);
    const float odd_beta = beta.load_padded(token + 1, job.length);
    const float odd_step = clamped_log2(odd_gate);
    const float through_odd = common::running_sum(clamped_log2(even_gate) + odd_step);

    shared.stage_free.wait_for_predecessor(chunk);
    Gates& gates = shared.gates_of(chunk);
    gates.log2_decay[t] = through_odd - odd_step;
    gates.log2_decay[t + 1] = through_odd;
    gates.beta[t] = even_beta;
    gates.beta[t + 1] = odd_beta;
    ptx::arrive(shared.keys_loaded[chunk]);
  }
}

}  // namespace gdn::hopper
