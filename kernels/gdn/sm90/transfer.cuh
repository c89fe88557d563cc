// The keys thread and the values thread of chunk_mma, which move tiles between device memory and
// shared memory by TMA.
//
// A buffer is empty for long enough to hide the latency of L2, but not that of device memory. So
// each thread prefetches a tile into L2 before it waits for the buffer. On a full card, prefetching
// further ahead is slower.
#pragma once

#include "gdn/sm90/shared.cuh"
#include "gdn/sm90/window.cuh"
#include "ptx/pdl.cuh"

namespace gdn::sm90 {

template <class Config>
DEVICE ptx::Coordinates corner_of(const Job<Config>& job, int head, int step) {
  const int skipped = job.chunk_at(step) * kChunk;
  return window(job.batch, job.first_token + skipped, job.length - skipped, head, job.first_column);
}

// Each block prefetches half of the job's initial state into L2, if that state is contiguous.
template <class Config>
DEVICE void prefetch_state(const Job<Config>& job) {
  constexpr int kRowBytes = sizeof(float) * kHeadSize,
                kBytes = kRowBytes * kHeadSize / kConsumerBlocks;
  const auto state = job.initial_state();
  if (!state.data) return;
  const bool dense = min(state.stride[0], state.stride[1]) == sizeof(float) &&
                     max(state.stride[0], state.stride[1]) == kRowBytes;
  if (dense && u64(state.data) % 16 == 0) {
    ptx::prefetch_to_l2((const char*)state.data + Cluster<Config>::rank() * kBytes, kBytes);
  }
}

// Multicasts this block's 64 channels of K and of Q to the consumer blocks and to `host`, which
// prepares the chunk.
template <class Config>
DEVICE void load_halves(Stage& stage, const ptx::TensorMap& q, const ptx::TensorMap& k,
                        const ptx::Coordinates& corner, bool with_queries, int host,
                        ptx::Mbarrier& full_barrier) {
  using Cluster = sm90::Cluster<Config>;
  const int bytes = (1 + with_queries) * sizeof(Tile);
  const int blocks = ((1 << kConsumerBlocks) - 1) | Config::kHasProducerBlocks << host;
  Tile* const half = Cluster::rank() ? &stage.k_right : &stage.k;
  ptx::arrive_expecting(full_barrier, kConsumerBlocks * bytes);
  if constexpr (Config::kHasProducerBlocks) ptx::arrive_expecting_at(host, full_barrier, bytes);
  ptx::multicast_box(half, k, corner, full_barrier, blocks);
  if (with_queries) ptx::multicast_box(half + 1, q, corner, full_barrier, blocks);
}

template <class Config>
DEVICE void load_keys(const Jobs<Config>& jobs, Shared<Config>& shared, const ptx::TensorMap& q,
                      const ptx::TensorMap& k) {
  jobs.each([&](const Job<Config>& job, u32 item) {
    if (item > 0) prefetch_state(job);
#pragma unroll 1
    for (int step = 0; step < job.chunks; ++step, ++item) {
      const ptx::Coordinates corner = corner_of(job, job.key_head, step);
      const bool with_queries = kReadsQueries<Config> && !job.leads_in(step);
      if (item + 1 >= kStages) {
        ptx::prefetch_box(k, corner);
        if (with_queries) ptx::prefetch_box(q, corner);
      }
      // keys_empty[i] releases item i - 1, so this waits for the release of item - kStages.
      shared.keys_empty.wait_for_predecessor(item + 1);
      load_halves<Config>(shared.stage(item), q, k, corner, with_queries,
                          Cluster<Config>::host_of(item % kProducerGroups), shared.keys_full[item]);
    }
  });
}

template <class Config>
DEVICE void move_values(const Jobs<Config>& jobs, Shared<Config>& shared, const ptx::TensorMap& v,
                        const ptx::TensorMap& out) {
  const LeadIn<Config> lead_in = jobs.lead_in();
  u32 item = 0;
  // Waits for the output that lies in the slot of `item`, and stores it.
  const auto drain_slot = [&] {
    if (item < kValueSlots) return;
    shared.output_full.wait(item - kValueSlots);
    if (Config::kTiledOutput && !lead_in.has(item - kValueSlots)) {
      // The fence for the scan's stores is issued here, where it does not hold up the scan.
      ptx::fence_async_proxy();
      ptx::store_box(out, shared.destination[item % kValueSlots], &shared.values_of(item));
      ptx::wait_stores_read();
    }
  };
  jobs.each([&](const Job<Config>& job, u32) {
#pragma unroll 1
    for (int step = 0; step < job.chunks; ++step, ++item) {
      const ptx::Coordinates corner =
          job.is_linear_part ? window(0, 0, 0, 0, 0) : corner_of(job, job.head, step);
      if (item >= kValueSlots && !job.is_linear_part) ptx::prefetch_box(v, corner);
      drain_slot();
      shared.destination[item % kValueSlots] = corner;
      ptx::arrive_expecting(shared.stage_full[item], sizeof(Tile));
      load_window(shared.values_of(item), v, corner, shared.stage_full[item]);
    }
  });
  for (int slot = 0; slot < kValueSlots; ++slot, ++item) drain_slot();
}

}  // namespace gdn::sm90
