// What all passes of the scan warpgroup share: the matrix that it carries, and the serial chain of
// products that takes it through a chunk.
//
// Everything is held transposed, with value columns as rows; warp w has columns 16w to 16w + 15.
// Each result is then the register operand of the next product, so the chain never passes through
// shared memory:
//
//     recall  S^T K^T   ->   solve, with T   ->   write  S^T += (...) K   ->   round S^T
//
// A pass does all other arithmetic while one of these products runs, and fills the gaps between
// them with its other products. It issues shared-memory loads one product ahead, since they get
// only the bandwidth that wgmma leaves. The remaining limit is the time that one warp takes to
// issue a step's 500 instructions while it shares the SM with a producer group.
#pragma once

#include "gdn/sm90/state.cuh"

namespace gdn::sm90 {

using common::finish;
using common::round_blocks;

template <class Config>
struct Chain {
  using Element = typename Config::Element;

  const Job<Config>& job;
  Shared<Config>& shared;
  const int warp;
  CheckpointOf<Config>* checkpoints;  // starts at the job's first segment
  TransposedState& state;
  Operand rounded_state[8];
  Accumulator chain_sum[4] = {};  // the result of the recall, and then of the solve
  PassGains<Config> gains;
  float* const output_scales;
  const bool resumes;

  DEVICE Chain(const Job<Config>& job, const Schedule& schedule, Shared<Config>& shared, int warp,
               TransposedState& state)
      : job(job),
        shared(shared),
        warp(warp),
        state(state),
        output_scales((float*)schedule.checkpoints),
        resumes(!schedule.follows_join) {
    const i64 segment =
        ChunkIndex<kSegment>::first_of(job.call, job.sequence) + job.skipped / kSegment;
    checkpoints =
        (CheckpointOf<Config>*)schedule.checkpoints + segment * job.call.value_heads + job.head;
  }

  DEVICE void start_first_recall(u32 item) {
    if constexpr (kHasGains<Config>) {
      // A launch that continues a sequence takes over the gain, so that the cut changes no bit.
      const bool continues = Config::kPass == Pass::kErrors && resumes && job.skipped > 0;
      gains.state = continues ? inverse_of_power(record_of(0).sizes.inverse_state_gain)
                              : gain_for(common::largest(state));
      scale_state(gains.state);
    }
    ptx::fence_async_proxy();
    release_keys_before(item, true);
    shared.keys_full.wait(item);
    start_recall(item);
  }

  DEVICE void start_recall(u32 item) {
    round_blocks<Element>(rounded_state, [&](int j, int e) { return state[j].value[e]; });
    common::start_product_nt<Element>(chain_sum, rounded_state, &shared.stage(item).k);
    // Measured this early, so that the warp's maximum has arrived by the time that it is needed.
    if constexpr (kHasGains<Config>) gains.largest_state = gains.measure(rounded_state);
  }

  DEVICE void end() {
    if constexpr (kHasGains<Config>) {
      const float inverse = inverse_of_power(gains.state);
      scale_state(inverse);
      const bool is_continued = Config::kPass == Pass::kErrors && job.call.state_out.data;
      if (is_continued) record_of(job.chunks).sizes.inverse_state_gain = inverse;
    }
  }

  DEVICE void scale_state(float factor) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      state[j] = make_block([&](int e) { return state[j].value[e] * factor; });
    }
    ptx::pin(state);
  }

  // The chunk's decay, with the change to the state's next gain.
  DEVICE float decay_factor(float chunk_decay) const {
    if constexpr (kHasGains<Config>) return gains.decay_to_next_state(chunk_decay);
    return chunk_decay;
  }

  DEVICE TokenValues write_factors(const Factors& factors) const {
    if constexpr (kHasGains<Config>)
      return TokenValues(factors.write) * gains.errors_to_next_state();
    return TokenValues(factors.write);
  }

  DEVICE void start_write(u32 item, const TokenValues& weight) {
    Operand left[4];
    round_blocks<Element>(left, [&](int j, int e) { return chain_sum[j].value[e] * weight(j, e); });
    common::continue_product_nn<Element>(state, left, &shared.stage(item).k);
  }

  DEVICE void load_values(u32 item, Operand (&values)[4]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] = shared.values_of(item).load_transposed(j, warp);
  }

  // Stores value(j, e) over V for the values thread to send out or, if TMA cannot store the output,
  // straight to device memory.
  template <class Value>
  DEVICE void store_output(u32 item, int chunk, Value value) {
    if constexpr (Config::kTiledOutput) {
      Operand rounded[4];
      round_blocks<Element>(rounded, value);
#pragma unroll
      for (int j = 0; j < 4; ++j) shared.values_of(item).store_transposed(j, warp, rounded[j]);
    } else if constexpr (Config::kPass != Pass::kTransitions) {
      const auto out = job.out().from(chunk * kChunk);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int j = i / 8, e = i % 8, t = 16 * j + fragment_column(e);
        const int column = job.first_column + 16 * warp + fragment_row(e);
        out[t].store_if(t < job.length - chunk * kChunk, column, value(j, e));
      }
    }
  }

  // Stores E or Z, and with gains the chunk's Record. Every lane stores the same Record, since a
  // branch on the lane makes ptxas give up uniform registers for the whole loop.
  DEVICE void store_errors(u32 item, int chunk) {
    store_output(item, chunk, [&](int j, int e) { return chain_sum[j].value[e]; });
    if constexpr (kHasGains<Config> && Config::kPass != Pass::kTransitions) {
      Operand rounded[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) rounded[j] = round_block<Element>(chain_sum[j]);
      const float inverse = inverse_of_power(gains.errors);
      Record& record = record_of(chunk);
      record.sizes = {inverse_of_power(gains.state), inverse, common::largest(rounded) * inverse,
                      gains.largest_input};
      if constexpr (Config::kPass == Pass::kReverse)
        record.scalars = shared.factors_of(item).bounds.scalars;
    }
  }

  // Waits for the chunk's write, which kPending newer wgmma groups follow, releases its K and Q,
  // and starts the next recall. A job's last K and Q are not released yet, since the states are
  // staged through them (state.cuh).
  template <int kPending>
  DEVICE void start_next_recall(u32 item, const WaitToken& next_keys) {
    next_keys.wait();
    finish<kPending>(state);
    if constexpr (kHasGains<Config>) gains.state = gains.next_state;
    release_keys_before(item + 1, next_keys.item != item);
    start_recall(next_keys.item);
  }

  // Releases T, P and the factors to their producer group, and the output to the values thread.
  DEVICE void release_stage(u32 item) {
    arrive_here_and_at(shared.output_full[item], Cluster<Config>::host_of(item % kProducerGroups),
                       shared.stage_empty[item]);
  }

  // Stores the rounded state that this chunk's recall read.
  DEVICE void save_checkpoint(u32 chunk) {
    Checkpoint& target = checkpoints[u64(chunk / 2) * job.call.value_heads];
#pragma unroll
    for (int j = 0; j < 8; ++j)
      target.store(4 * Cluster<Config>::rank() + warp, j, rounded_state[j]);
  }

 private:
  DEVICE Record& record_of(u32 chunk) const {
    auto& checkpoint = checkpoints[u64(chunk / 2) * job.call.value_heads];
    return checkpoint.records[chunk % 2][4 * Cluster<Config>::rank() + warp];
  }

  DEVICE static void arrive_here_and_at(ptx::Mbarrier& here, int rank, ptx::Mbarrier& there,
                                        bool condition = true) {
    __syncwarp();
    const bool elected = ptx::is_elected() && condition;
    ptx::arrive(here, elected);
    ptx::arrive_at(rank, there, elected);
  }

  DEVICE void release_keys_before(u32 item, bool condition) {
    arrive_here_and_at(shared.keys_empty[item], Cluster<Config>::rank() ^ 1,
                       shared.keys_empty[item], condition);
  }
};

// The scan warpgroup. A step runs from the end of one recall to the end of the next: ptxas drains
// wgmma at the loop's back edge, so the loop is cut after the recall, where that costs least. A
// job's last step recalls its own chunk again and discards the result, which is cheaper than a
// branch.
template <class Scan, class Config>
DEVICE void scan(const Jobs<Config>& jobs, Shared<Config>& shared, int warp) {
  StateHandover<Config> handover{shared, warp};
  u32 item = 0;
  jobs.each([&](const Job<Config>& job, u32) {
    handover.begin(job, item);
    if (job.chunks > 0) {
      Scan pass(job, jobs.schedule, shared, warp, handover.state);
      pass.begin(item);
      int step = 0;
      const auto next = [&] { return item + (step + 1 < job.chunks); };
      if constexpr (Config::kLeadsIn) {
#pragma unroll 1
        for (; step < job.lead_in; ++step, ++item) pass.advance_state(item, next(), [] {});
      }
#pragma unroll 1
      for (; step < job.chunks; ++step, ++item) pass.step(item, next(), job.chunk_at(step));
      pass.end();
    }
    handover.end(job);
  });
  handover.save(item);
}

}  // namespace gdn::sm90
