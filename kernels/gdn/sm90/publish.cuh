// The thread of chunk_mma that makes the proxy fences for a team's results, and mirrors them into
// the blocks that scan.
#pragma once

#include "gdn/sm90/shared.cuh"

namespace gdn::sm90 {

// Calls send(rank) for the scanning blocks that this one prepares for, itself aside.
template <class Config, class Send>
DEVICE void each_receiver(Send send) {
  if constexpr (Config::kHasProducerBlock) {
    send(0), send(1);
  } else {
    send(Cluster<Config>::rank() ^ 1);
  }
}

template <class Config>
DEVICE void publish(const Jobs<Config>& jobs, Shared<Config>& shared, int team) {
  constexpr int kBytes = (1 + kReadsQueries<Config>)*sizeof(Tile) + sizeof(Factors);
  Desk& desk = shared.desk(team);
  u32 end = 0;
  each_own_chunk(jobs, team, [&](const Job<Config>&, int, u32 item) {
    end = item + 1;
    Stage& stage = shared.stage(item);
    ptx::Mbarrier& prepared = shared.prepared[item];
    if constexpr (kReadsQueries<Config>) {
      desk.p_stored.wait(item / kTeams);
      ptx::fence_async_proxy();
      each_receiver<Config>(
          [&](int rank) { ptx::mirror_to(rank, &stage.p, sizeof(Tile), prepared); });
    }
    desk.t_stored.wait(item / kTeams);
    ptx::fence_async_proxy();
    if (!Config::kHasProducerBlock) ptx::arrive(prepared);
    each_receiver<Config>([&](int rank) {
      ptx::mirror_to(rank, &stage.t, sizeof(Tile), prepared);
      ptx::mirror_to(rank, &shared.factors_of(item), sizeof(Factors), prepared);
      ptx::arrive_expecting_at(rank, prepared, kBytes);
    });
  });
  // Or the block might leave with the scan's last arrivals still on their way to it.
  if (end) shared.stage_free.wait(end - 1);
}

}  // namespace gdn::sm90
