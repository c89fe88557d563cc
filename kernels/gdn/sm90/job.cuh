// What a launch of chunk_mma computes, and how its clusters share the work.
#pragma once

#include "common/tile.cuh"
#include "gdn/call.cuh"
#include "gdn/chunk_index.cuh"

namespace gdn::sm90 {

using common::ceil_div;

constexpr int kChunk = 64;
constexpr int kBlocks = 2;  // that scan
constexpr int kTeams = 2;   // that prepare chunks, in turn
constexpr int kWarpgroup = 128;
constexpr int kHeadSize = 128;

// Config::kPass. All four walk the chunks of a head with one float32 matrix in registers.
enum class Pass {
  kOutput,       // the forward pass
  kTransitions,  // what each piece of a split sequence does to the state; see join_pieces.cuh
  kErrors,       // the forward pass as the backward pass needs it: E in place of O, and checkpoints
  kReverse,      // the gradients of E and of the state, from the last chunk to the first
};

template <class Config>
constexpr bool kReadsQueries = Config::kPass == Pass::kOutput || Config::kPass == Pass::kReverse;

// The scan has no time to scale its output. In Half it must, lest P leave the range.
template <class Config>
constexpr bool kScalesOutput =
    Config::kPass == Pass::kOutput && kSame<typename Config::Element, Half>;

template <class Config>
DEVICE float query_scale_of(const Call<Config>& call) {
  return kScalesOutput<Config> ? 1.f : call.scale;
}

// The backward pass keeps a rounded state and its gradient for each segment of two chunks.
constexpr int kSegment = 2 * kChunk;
using Checkpoint = common::Squares<kHeadSize, kHeadSize>;  // [value, key]

struct Schedule {
  Checkpoint* checkpoints;  // [place, head]
  int jobs;
  int pieces;      // equal ones, of
  int begin, end;  // these 64ths of each sequence
  int concurrent;  // the previous launch, and waits for it only before it ends
};

// Each scanning block has one of the teams, or with Config::kHasProducerBlock a third block has
// both.
template <class Config>
struct Cluster {
  static constexpr int kSize = kBlocks + Config::kHasProducerBlock, kHelper = kBlocks;

  DEVICE static u32 index() { return blockIdx.x / kSize; }
  DEVICE static u32 count() { return gridDim.x / kSize; }
  DEVICE static int rank() { return blockIdx.x % kSize; }
  DEVICE static bool is_helper() { return Config::kHasProducerBlock && rank() == kHelper; }
  DEVICE static int home_of(u32 team) { return Config::kHasProducerBlock ? kHelper : team; }
  DEVICE static bool is_home_of(u32 team) { return home_of(team) == rank(); }
};

// A cluster's work on one head of one piece of a sequence. Jobs count heads fastest.
template <class Config>
struct Job : gdn::Job<Config, kHeadSize / kBlocks> {
  using Base = gdn::Job<Config, kHeadSize / kBlocks>;
  static constexpr bool kTransitions = Config::kPass == Pass::kTransitions;

  int skipped, chunks;  // tokens of the sequence before the job, and its own chunks
  int slot;             // where the states of pieces are kept
  bool is_last_piece;

  // kTransitions has two jobs for each piece but the last.
  DEVICE static int slots_each(const Schedule& schedule) {
    return kTransitions ? 2 * (schedule.pieces - 1) : schedule.pieces;
  }

  DEVICE Job(const Call<Config>& call, const Schedule& schedule, u32 index)
      : Base(call, index / call.value_heads / slots_each(schedule), index % call.value_heads,
             Cluster<Config>::rank() * kHeadSize / kBlocks),
        slot(index / call.value_heads) {
    const int piece = slot % u32(slots_each(schedule)) / (kTransitions ? 2 : 1);
    is_last_piece = piece == schedule.pieces - 1;
    constexpr int kGrain = Config::kPass == Pass::kErrors ? kSegment : kChunk;
    const u32 whole = this->length, grains = ceil_div(whole, kGrain);
    const u32 begin = grains * schedule.begin / 64, end = grains * schedule.end / 64;
    const u32 each = ceil_div(end - begin, schedule.pieces), first = min(begin + piece * each, end);
    skipped = min(first * kGrain, whole);
    this->first_token += skipped;
    this->length = min(min(first + each, end) * kGrain, whole) - skipped;
    chunks = ceil_div(this->length, kChunk);
  }

  // The job that starts from the identity and has no values, and so finds a piece's linear part.
  DEVICE bool is_linear_part() const { return kTransitions && slot % 2; }

  DEVICE int chunk_at(int step) const {
    return Config::kPass == Pass::kReverse ? chunks - 1 - step : step;
  }
};

// The clusters stay, and take the jobs in turn: a job's first chunks are then loaded and prepared
// while the job before it is still being scanned.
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
