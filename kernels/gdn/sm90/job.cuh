// What a launch of chunk_mma computes, and how its clusters share the work.
#pragma once

#include "common/tile.cuh"
#include "gdn/call.cuh"
#include "gdn/chunk_index.cuh"
#include "gdn/gains.cuh"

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

struct Schedule {
  // CheckpointOf<Config> [segment, head], as ChunkIndex numbers the segments. With
  // Config::kScaledOutput, the inverse gains of one sequence's output: [chunk, head, columns / 16].
  void* checkpoints;
  int jobs;
  // The launch covers [begin/64, end/64) of each sequence, in `pieces` equal parts.
  int pieces;
  int begin, end;
  // If set, the launch runs beside the previous one, and waits for it only before it ends.
  int concurrent;
};

// Which block of the cluster does what. Each consumer block hosts one producer group, unless
// Config::kHasProducerBlock adds a third block that hosts both.
template <class Config>
struct Cluster {
  static constexpr int kSize = kConsumerBlocks + Config::kHasProducerBlock,
                       kProducerRank = kConsumerBlocks;

  DEVICE static u32 index() { return blockIdx.x / kSize; }
  DEVICE static u32 count() { return gridDim.x / kSize; }
  DEVICE static int rank() { return blockIdx.x % kSize; }
  DEVICE static bool is_producer_block() {
    return Config::kHasProducerBlock && rank() == kProducerRank;
  }
  DEVICE static int host_of(u32 group) { return Config::kHasProducerBlock ? kProducerRank : group; }
  DEVICE static bool hosts(u32 group) { return host_of(group) == rank(); }
};

// A cluster's work on one head of one piece of a sequence. The head varies fastest with the index.
template <class Config>
struct Job : gdn::Job<Config, kHeadSize / kConsumerBlocks> {
  using Base = gdn::Job<Config, kHeadSize / kConsumerBlocks>;
  static constexpr bool kTransitions = Config::kPass == Pass::kTransitions;

  int skipped, chunks;  // the sequence's tokens before this job, and the job's own chunks
  int slot;             // indexes state_in, and with kTransitions state_out too
  bool is_last_piece;

  // kTransitions has two jobs for each piece but the last: one finds B, the other A.
  DEVICE static int slots_per_sequence(const Schedule& schedule) {
    return kTransitions ? 2 * (schedule.pieces - 1) : schedule.pieces;
  }

  DEVICE Job(const Call<Config>& call, const Schedule& schedule, u32 index)
      : Base(call, index / call.value_heads / slots_per_sequence(schedule),
             index % call.value_heads, Cluster<Config>::rank() * kHeadSize / kConsumerBlocks),
        slot(index / call.value_heads) {
    const int piece = slot % u32(slots_per_sequence(schedule)) / (kTransitions ? 2 : 1);
    is_last_piece = piece == schedule.pieces - 1;
    // A sequence is cut at whole chunks, or at whole segments in the pass that stores S for each.
    constexpr int kGrain = Config::kPass == Pass::kErrors ? kSegment : kChunk;
    const u32 sequence_length = this->length, grains = ceil_div(sequence_length, kGrain);
    const u32 begin = grains * schedule.begin / 64, end = grains * schedule.end / 64;
    const u32 each = ceil_div(end - begin, schedule.pieces), first = min(begin + piece * each, end);
    skipped = min(first * kGrain, sequence_length);
    this->first_token += skipped;
    this->length = min(min(first + each, end) * kGrain, sequence_length) - skipped;
    chunks = ceil_div(this->length, kChunk);
  }

  // Whether this job finds A, a piece's linear part, by starting from the identity with V = 0.
  DEVICE bool is_linear_part() const { return kTransitions && slot % 2; }

  DEVICE int chunk_at(int step) const {
    return Config::kPass == Pass::kReverse ? chunks - 1 - step : step;
  }
};

// The clusters are persistent and take the jobs round-robin, so a job's first chunks are loaded and
// prepared while the previous job is still being scanned.
template <class Config>
struct Jobs {
  const Call<Config>& call;
  const Schedule& schedule;

  // Calls work(job, item), where `item` counts the chunks of the cluster's earlier jobs.
  template <class Work>
  DEVICE void each(Work work) const {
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
