// What a launch of chunk_mma computes, and how its clusters share the work.
#pragma once

#include "common/tile.cuh"
#include "gdn/chunk_index.cuh"
#include "gdn/gains.cuh"
#include "gdn/pieces.cuh"

namespace gdn::sm90 {

using common::ceil_div;

constexpr int kChunk = 64;
constexpr int kConsumerBlocks = 2;  // the blocks of a cluster that run a scan
constexpr int kProducerGroups = 2;  // they prepare alternate chunks
constexpr int kWarpgroup = 128;
constexpr int kHeadSize = 128;

// The values of Config::kPass. All four walk the chunks of a head with one float32 matrix in
// registers.
enum class Pass {
  kOutput,       // the forward pass
  kTransitions,  // what each piece of a split sequence does to the state; see join_pieces.cuh
  kErrors,       // the forward pass, storing E and checkpoints for the backward pass in place of O
  kReverse,      // the gradients of E and of the state, from the last chunk to the first
};

template <class Config>
constexpr bool kReadsQueries = Config::kPass == Pass::kOutput || Config::kPass == Pass::kReverse;

// The scale that is folded into P and into the queries' factors. That is `scale`, which saves the
// scan a multiply, unless it could take P out of range. Then it is P's gain.
template <class Config>
DEVICE float query_scale_of(const Call<Config>& call) {
  return kHasGains<Config> ? kPGain<Config> : call.scale;
}

// The part of `scale` that is left to the scan.
template <class Config>
DEVICE float remaining_scale_of(const Call<Config>& call) {
  static_assert(kHasGains<Config>);
  return call.scale * (1.f / query_scale_of(call));
}

// The backward pass stores a rounded state and its gradient once per segment of two chunks.
constexpr int kSegment = 2 * kChunk;
using Checkpoint = common::Squares<kHeadSize, kHeadSize>;  // [value, key]

// The jobs of a launch with Config::kLeadsIn, which has a cluster for each.
struct Share {
  u32 first_head, heads;  // counted through all sequences
  u32 cuts;               // the pieces lie between the 64ths that these bytes give

  template <class Config>
  DEVICE JobId job(const Call<Config>& call, u32 index) const {
    const u32 head = first_head + index % heads;
    return {head / call.value_heads, head % call.value_heads, index / heads};
  }

  DEVICE int place(int cut) const { return (cuts >> 8 * cut & 0xff) * (kWhole / 64); }
};

struct Schedule {
  // CheckpointOf<Config> [segment, head], as ChunkIndex numbers the segments. With
  // Config::kScaledOutput, the inverse gains of one sequence's output: [chunk, head, columns / 16].
  void* checkpoints;
  int jobs;
  Pieces pieces;
  Share share;
  // If set, the launch runs beside the previous one, and waits for it only before it ends.
  int concurrent;
  // The pieces' first states come from join_pieces.cuh. Otherwise a piece that does not begin its
  // sequence resumes where an earlier launch stopped.
  int follows_join;
};

// Which block of the cluster does what. Each consumer block hosts one producer group, unless
// Config::kHasProducerBlocks adds a block for each group.
template <class Config>
struct Cluster {
  static constexpr int kFirstHost = Config::kHasProducerBlocks ? kConsumerBlocks : 0;
  static constexpr int kSize = kFirstHost + kProducerGroups;

  DEVICE static u32 index() { return blockIdx.x / kSize; }
  DEVICE static u32 count() { return gridDim.x / kSize; }
  DEVICE static int rank() { return blockIdx.x % kSize; }
  DEVICE static bool is_producer_block() {
    return Config::kHasProducerBlocks && rank() >= kConsumerBlocks;
  }
  DEVICE static int host_of(u32 group) { return kFirstHost + group; }
  DEVICE static bool hosts(u32 group) { return host_of(group) == rank(); }
};

// A cluster's work on one head of one piece of a sequence.
//
// With Config::kLeadsIn, a job finds its piece's first state itself: it scans all earlier tokens as
// a lead-in, without their outputs. That is quicker than a whole scan, and gives the same bits.
template <class Config>
struct Job : PieceJob<Config, kHeadSize / kConsumerBlocks, Config::kPass == Pass::kTransitions> {
  int chunks;
  int lead_in = 0;  // how many of them

  DEVICE Job(const Call<Config>& call, const Schedule& schedule, u32 index)
      : Job::PieceJob(call, schedule.pieces,
                      Config::kLeadsIn ? schedule.share.job(call, index)
                                       : Job::id_of(call, schedule.pieces, index),
                      Cluster<Config>::rank() * kHeadSize / kConsumerBlocks) {
    static_assert(kGrain % kSegment == 0);
    const int piece = this->piece;
    if constexpr (Config::kLeadsIn) {
      lead_in = ceil_div(this->tokens_before(schedule.share.place(piece)), kChunk);
      this->cut(0, schedule.share.place(piece + 1));
    } else {
      this->cut(schedule.pieces.begin_of(piece), schedule.pieces.end_of(piece));
    }
    chunks = ceil_div(this->length, kChunk);
  }

  DEVICE bool leads_in(int step) const { return Config::kLeadsIn && step < lead_in; }

  DEVICE int chunk_at(int step) const {
    return Config::kPass == Pass::kReverse ? chunks - 1 - step : step;
  }
};

// Tells the chunks of a lead-in, which need neither Q nor P and store nothing, from the others. A
// launch with lead-ins gives each cluster one job, so the chunks' items say which they are.
template <class Config>
class LeadIn {
  const u32 chunks;

 public:
  DEVICE LeadIn(const Call<Config>& call, const Schedule& schedule)
      : chunks(Config::kLeadsIn ? Job<Config>(call, schedule, Cluster<Config>::index()).lead_in
                                : 0) {}

  DEVICE bool has(u32 item) const { return Config::kLeadsIn && item < chunks; }
};

// The clusters are persistent and take the jobs round-robin, so a job's first chunks are loaded and
// prepared while the previous job is still being scanned.
template <class Config>
struct Jobs {
  const Call<Config>& call;
  const Schedule& schedule;

  DEVICE LeadIn<Config> lead_in() const { return {call, schedule}; }

  // Calls work(job, item), where `item` counts the chunks of the cluster's earlier jobs.
  template <class Work>
  DEVICE void each(Work work) const {
    // With lead-ins a cluster has one job, and the kernel compiles sooner without the loop.
    if constexpr (Config::kLeadsIn)
      return work(Job<Config>(call, schedule, Cluster<Config>::index()), 0);
    u32 item = 0;
    for (u32 index = Cluster<Config>::index(); index < schedule.jobs;
         index += Cluster<Config>::count()) {
      const Job<Config> job(call, schedule, index);
      work(job, item);
      item += job.chunks;
    }
  }
};

}  // namespace gdn::sm90
