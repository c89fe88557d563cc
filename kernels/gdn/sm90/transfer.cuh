// The two threads of chunk_mma that move tiles between device memory and shared memory.
//
// A buffer is free for too short a time to hide device memory's latency, but not L2's. So each
// prefetches a tile before it waits for the buffer; on a full card, further ahead is slower.
#pragma once

#include "gdn/sm90/shared.cuh"
#include "gdn/sm90/window.cuh"
#include "ptx/pdl.cuh"

namespace gdn::sm90 {

template <class Config>
DEVICE ptx::Corner corner_of(const Job<Config>& job, int head, int step) {
  const int skipped = job.chunk_at(step) * kChunk;
  return window(job.batch, job.first_token + skipped, job.length - skipped, head, job.first_column);
}

// Each block asks for half of the incoming state, if that is one piece of memory.
template <class Config>
DEVICE void prefetch_state(const Job<Config>& job) {
  constexpr int kRowBytes = sizeof(float) * kHeadSize, kBytes = kRowBytes * kHeadSize / kBlocks;
  if (!job.call.state_in.data) return;
  const auto state = job.call.state_in[job.slot][job.head];
  const bool dense = min(state.stride[0], state.stride[1]) == sizeof(float) &&
                     max(state.stride[0], state.stride[1]) == kRowBytes;
  if (dense && u64(state.data) % 16 == 0) {
    ptx::prefetch_to_l2((const char*)state.data + Cluster<Config>::rank() * kBytes, kBytes);
  }
}

// This block's half of K and of Q, for the whole cluster.
template <class Config>
DEVICE void load_halves(Stage& stage, const ptx::TensorMap& q, const ptx::TensorMap& k,
                        const ptx::Corner& corner, ptx::Mbarrier& loaded) {
  using Cluster = sm90::Cluster<Config>;
  constexpr int kBytes = (1 + kReadsQueries<Config>)*sizeof(Tile);
  constexpr int kAllBlocks = (1 << Cluster::kSize) - 1;
  Tile* const half = Cluster::rank() ? &stage.k_right : &stage.k;
  ptx::arrive_expecting(loaded, kBlocks * kBytes);
  if constexpr (Config::kHasProducerBlock)
    ptx::arrive_expecting_at(Cluster::kHelper, loaded, kBytes);
  ptx::multicast_box(half, k, corner, loaded, kAllBlocks);
  if constexpr (kReadsQueries<Config>) ptx::multicast_box(half + 1, q, corner, loaded, kAllBlocks);
}

template <class Config>
DEVICE void load_keys(const Jobs<Config>& jobs, Shared<Config>& shared, const ptx::TensorMap& q,
                      const ptx::TensorMap& k) {
  jobs.each([&](const Job<Config>& job, u32 item) {
    if (item > 0) prefetch_state(job);
#pragma unroll 1
    for (int step = 0; step < job.chunks; ++step, ++item) {
      const ptx::Corner corner = corner_of(job, job.key_head, step);
      if (item + 1 >= kStages) {
        ptx::prefetch_box(k, corner);
        if (kReadsQueries<Config>) ptx::prefetch_box(q, corner);
      }
      shared.keys_free.wait_for_predecessor(item + 1);
      load_halves<Config>(shared.stage(item), q, k, corner, shared.keys_loaded[item]);
    }
  });
}

template <class Config>
DEVICE void move_values(const Jobs<Config>& jobs, Shared<Config>& shared, const ptx::TensorMap& v,
                        const ptx::TensorMap& out) {
  u32 item = 0;
  const auto empty_slot = [&] {
    if (item < kValueSlots) return;
    shared.emitted.wait(item - kValueSlots);
    if constexpr (Config::kTiledOutput) {
      ptx::fence_async_proxy();  // here, where nobody waits for it, rather than in the scan
      ptx::store_box(out, shared.destination[item % kValueSlots], &shared.values_of(item));
      ptx::wait_stores_read();
    }
  };
  jobs.each([&](const Job<Config>& job, u32) {
#pragma unroll 1
    for (int step = 0; step < job.chunks; ++step, ++item) {
      const ptx::Corner corner =
          job.is_linear_part() ? window(0, 0, 0, 0, 0) : corner_of(job, job.head, step);
      if (item >= kValueSlots && !job.is_linear_part()) ptx::prefetch_box(v, corner);
      empty_slot();
      shared.destination[item % kValueSlots] = corner;
      ptx::arrive_expecting(shared.prepared[item], sizeof(Tile));
      load_window(shared.values_of(item), v, corner, shared.prepared[item]);
    }
  });
  for (int slot = 0; slot < kValueSlots; ++slot, ++item) empty_slot();
}

}  // namespace gdn::sm90
