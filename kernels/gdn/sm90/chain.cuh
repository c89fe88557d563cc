// What every pass of the scan warpgroup has: the matrix that it carries, and the serial chain.
//
// It holds everything transposed, value columns as rows; warp w has columns 16w to 16w + 15.
// Each result is then the next product's register operand, and the chain never passes through
// shared memory:
//
//     recall  S^T K^T   ->   solve, with T   ->   write  S^T += (...) K   ->   round S^T
//
// A pass does all other arithmetic while one of these products runs, and gives the tensor cores its
// other products for the gaps between them. It loads from shared memory a whole product ahead,
// since a load waits for what wgmma leaves over. What then limits it is the time that one warp
// takes to issue a step's 500 instructions beside a team.
#pragma once

#include "gdn/sm90/state.cuh"

namespace gdn::sm90 {

// Element e of block j of the operand becomes value(j, e), rounded.
template <class Element, int kCount, class Value>
DEVICE void round_blocks(Operand (&blocks)[kCount], Value value) {
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    blocks[j] = round_block<Element>(make_block([&](int e) { return value(j, e); }));
  }
  ptx::pin(blocks);
}

// Waits until only the newest kPending groups run, which leaves these sums complete.
template <int kPending, class Sums>
DEVICE void finish(Sums& sums) {
  ptx::wgmma_wait<kPending>();
  ptx::pin(sums);
}

template <class Config>
struct Chain {
  using Element = typename Config::Element;

  const Job<Config>& job;
  Shared<Config>& shared;
  const int warp;
  Checkpoint* checkpoints;  // from the job's first segment on
  TransposedState& state;
  Operand rounded_state[8];
  Accumulator link[4] = {};  // what is recalled, then what is solved

  DEVICE Chain(const Job<Config>& job, const Schedule& schedule, Shared<Config>& shared, int warp,
               TransposedState& state)
      : job(job), shared(shared), warp(warp), state(state) {
    const i64 place =
        ChunkIndex<kSegment>::first_of(job.call, job.sequence) + job.skipped / kSegment;
    checkpoints = schedule.checkpoints + place * job.call.value_heads + job.head;
  }

  DEVICE void start_first_recall(u32 item) {
    ptx::fence_async_proxy();
    free_keys_before(item, true);
    shared.keys_loaded.wait(item);
    start_recall(item);
  }

  DEVICE void start_recall(u32 item) {
    round_blocks<Element>(rounded_state, [&](int j, int e) { return state[j].value[e]; });
    common::start_product_nt<Element>(link, rounded_state, &shared.stage(item).k);
  }

  DEVICE void decay_state(float factor) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      state[j] = make_block([&](int e) { return state[j].value[e] * factor; });
    }
    ptx::pin(state);
  }

  DEVICE void start_write(u32 item, const TokenValues& weight) {
    Operand left[4];
    round_blocks<Element>(left, [&](int j, int e) { return link[j].value[e] * weight(j, e); });
    common::continue_product_nn<Element>(state, left, &shared.stage(item).k);
  }

  DEVICE void load_values(u32 item, Operand (&values)[4]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] = shared.values_of(item).load_transposed(j, warp);
  }

  // Hands value(j, e) to the values thread or, if TMA cannot store it, writes it out.
  template <class Value>
  DEVICE void emit(u32 item, int chunk, Value value) {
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

  // Once the chunk's write is done, with kPending newer groups. A job's last K and Q are kept, for
  // the states to pass through.
  template <int kPending>
  DEVICE void start_next_recall(u32 item, const WaitToken& next_keys) {
    next_keys.wait();
    finish<kPending>(state);
    free_keys_before(item + 1, next_keys.item != item);
    start_recall(next_keys.item);
  }

  // Frees T, P and the factors, and hands over the output.
  DEVICE void free_stage(u32 item) {
    tell(shared.emitted[item], Cluster<Config>::home_of(item % kTeams), shared.stage_free[item]);
  }

  // Of the state as the chunk's recall read it.
  DEVICE void save_checkpoint(u32 chunk) {
    Checkpoint& target = checkpoints[u64(chunk / 2) * job.call.value_heads];
#pragma unroll
    for (int j = 0; j < 8; ++j)
      target.store(4 * Cluster<Config>::rank() + warp, j, rounded_state[j]);
  }

 private:
  DEVICE static void tell(ptx::Mbarrier& here, int rank, ptx::Mbarrier& there,
                          bool condition = true) {
    __syncwarp();
    const bool elected = ptx::is_elected() && condition;
    ptx::arrive(here, elected);
    ptx::arrive_at(rank, there, elected);
  }

  DEVICE void free_keys_before(u32 item, bool condition) {
    tell(shared.keys_free[item], Cluster<Config>::rank() ^ 1, shared.keys_free[item], condition);
  }
};

// A step runs from one recall's end to the next one's: ptxas lets no product run on into the next
// iteration, and there the least is lost by that. The last step recalls its own chunk again, in
// vain, which is cheaper than a branch.
template <class Scan, class Config>
DEVICE void scan(const Jobs<Config>& jobs, Shared<Config>& shared, int warp) {
  Handover<Config> handover{shared, warp};
  u32 item = 0;
  jobs.each([&](const Job<Config>& job, u32) {
    handover.begin(job, item);
    if (job.chunks > 0) {
      Scan pass(job, jobs.schedule, shared, warp, handover.state);
      pass.begin(item);
#pragma unroll 1
      for (int step = 0; step < job.chunks; ++step, ++item) {
        pass.step(item, item + (step + 1 < job.chunks), job.chunk_at(step));
      }
    }
    handover.end(job);
  });
  handover.save(item);
}

}  // namespace gdn::sm90
