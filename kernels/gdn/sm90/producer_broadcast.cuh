// The broadcast thread of a producer group in chunk_mma. It issues the proxy fences for the group's
// results (T, P and the factors), and copies them into the consumer blocks.
#pragma once

#include "gdn/sm90/shared.cuh"

namespace gdn::sm90 {

// Calls send(rank) for each consumer block other than this one.
template <class Config, class Send>
DEVICE void each_receiver(Send send) {
  if constexpr (Config::kHasProducerBlocks) {
    send(0), send(1);
  } else {
    send(Cluster<Config>::rank() ^ 1);
  }
}

template <class Config>
DEVICE void broadcast(const Jobs<Config>& jobs, Shared<Config>& shared, int group) {
  ProducerShared& producer = shared.producer;
  u32 end = 0;
  each_own_chunk(jobs, group, [&](const Job<Config>& job, int step, u32 item) {
    const bool has_p = kReadsQueries<Config> && !job.leads_in(step);
    const int bytes = (1 + has_p) * sizeof(Tile) + sizeof(FactorsOf<Config>);
    end = item + 1;
    Stage& stage = shared.stage(item);
    ptx::Mbarrier& stage_full = shared.stage_full[item];
    // Also in a lead-in, since every phase of a barrier must be waited for.
    if constexpr (kReadsQueries<Config>) producer.p_full.wait(item / kProducerGroups);
    if (has_p) {
      ptx::fence_async_proxy();
      each_receiver<Config>(
          [&](int rank) { ptx::copy_to_block(rank, &stage.p, sizeof(Tile), stage_full); });
    }
    producer.t_full.wait(item / kProducerGroups);
    ptx::fence_async_proxy();
    if (!Config::kHasProducerBlocks) ptx::arrive(stage_full);
    each_receiver<Config>([&](int rank) {
      ptx::copy_to_block(rank, &stage.t, sizeof(Tile), stage_full);
      ptx::copy_to_block(rank, &shared.factors_of(item), sizeof(FactorsOf<Config>), stage_full);
      ptx::arrive_expecting_at(rank, stage_full, bytes);
    });
  });
  // Without this wait, the block could exit while the scan's last arrivals are on their way to it.
  if (end) shared.stage_empty.wait(end - 1);
}

}  // namespace gdn::sm90
