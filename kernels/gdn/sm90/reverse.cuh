// The scan warpgroup's Pass::kReverse, which runs from the last chunk to the first. It carries dS,
// the gradient of the state, and is given dO in place of V. With T = (I + diag(beta) N)^-1, and P
// without its beta:
//
//     Z = T^T (P^T dO + e^(c_last - c) K dS)         which is dV / beta
//     dS = e^c_last dS + scale Q^T e^c dO - K^T e^c beta Z
//
// A step issues its products in this order:
//
//     half of dO^T e^c Q | solve | its other half | write | the next chunk's recall | its dO^T P
#pragma once

#include "gdn/sm90/chain.cuh"

namespace gdn::sm90 {

template <class Config>
struct ReverseScan : Chain<Config> {
  using Element = typename Config::Element;
  using Base = Chain<Config>;
  using Base::Base, Base::job, Base::shared, Base::chain_sum, Base::state, Base::gains;

  Accumulator intra_chunk[4];  // dO^T P
  Operand weighted[2][2];      // dO^T times the queries' factors, in two halves
  TokenValues recall;
  float p_to_errors;  // takes intra_chunk to the errors' gain

  DEVICE void begin(u32 item) {
    this->start_first_recall(item);
    begin_chunk(shared.stage_full.try_wait(item), true);
    finish<0>(chain_sum);
    ptx::pin(intra_chunk);
  }

  DEVICE void step(u32 item, u32 next, int chunk) {
    Stage& stage = shared.stage(item);
    TokenValues write;
    if constexpr (!kHasGains<Config>) write = this->write_factors(shared.factors_of(item));
    common::start_product_nn<Element>(state, weighted[0], &stage.q);
    Operand left[4];
    round_blocks<Element>(left, [&](int j, int e) {
      const float intra = intra_chunk[j].value[e];
      return fmaf(recall(j, e), chain_sum[j].value[e],
                  kHasGains<Config> ? intra * p_to_errors : intra);
    });
    common::start_product_nn<Element, false>(chain_sum, left, &stage.t);
    if constexpr (kHasGains<Config>) write = this->write_factors(shared.factors_of(item));
    common::continue_product_nn<Element>(state, weighted[1], &stage.q, 2);
    const WaitToken keys_full = shared.keys_full.try_wait(next);
    finish<1>(chain_sum);
    this->start_write(item, write);

    if (chunk % 2 == 1 || chunk == job.chunks - 1) this->save_checkpoint(chunk);
    this->store_errors(item, chunk);
    const WaitToken stage_full = shared.stage_full.try_wait(next);
    this->template start_next_recall<0>(item, keys_full);
    begin_chunk(stage_full, next != item);
    // In a job's last step a product still reads P after this release, but its result is unused.
    this->release_stage(item);
    finish<0>(chain_sum);
    ptx::pin(intra_chunk);
  }

 private:
  // Does the rest of the work that precedes a chunk's solve, while its recall runs. `is_new_chunk`
  // is false when a job's last step repeats its own chunk, and dS must then not decay again.
  DEVICE void begin_chunk(const WaitToken& stage_full, bool is_new_chunk) {
    const u32 item = stage_full.item;
    const Factors& factors = shared.factors_of(item);
    Operand grad_out[4];
    stage_full.wait();
    const float chunk_decay = factors.chunk_decay;
    this->load_values(item, grad_out);
    TokenValues query;
    if constexpr (!kHasGains<Config>) query = TokenValues(factors.query);
    if constexpr (!kHasGains<Config>) recall = TokenValues(factors.recall);
    common::continue_product_nn<Element, false>(intra_chunk, grad_out, &shared.stage(item).p);
    if constexpr (kHasGains<Config>) {
      const Bounds& bounds = shared.factors_of(item).bounds;
      gains.choose(bounds, grad_out);
      p_to_errors = bounds.scalars.inverse_p_gain * gains.errors;
      query = TokenValues(factors.query) * (remaining_scale_of(job.call) * gains.next_state);
    }
    this->scale_state(is_new_chunk ? this->decay_factor(chunk_decay) : 1.f);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      round_blocks<Element>(weighted[half], [&](int j, int e) {
        return common::widen_element<Element>(grad_out[2 * half + j], e) * query(2 * half + j, e);
      });
    }
    // With gains there are no registers for these until `query` is used up.
    if constexpr (kHasGains<Config>) recall = TokenValues(factors.recall) * gains.state_to_errors();
  }
};

}  // namespace gdn::sm90
