// The scan warpgroup's forward passes, which run from the first chunk to the last.
#pragma once

#include "gdn/sm90/chain.cuh"

namespace gdn::sm90 {

template <class Config>
struct ForwardChain : Chain<Config> {
  using Element = typename Config::Element;
  using Chain<Config>::Chain, Chain<Config>::shared, Chain<Config>::chain_sum, Chain<Config>::gains;

  Operand packed_values[4];  // V^T as loaded, until finish_recall widens it into `values`
  Accumulator values[4];
  TokenValues recall;
  Bounds bounds;

  DEVICE void load_for_solve(const WaitToken& stage_full) {
    stage_full.wait();
    this->load_values(stage_full.item, packed_values);
    recall = TokenValues(shared.factors_of(stage_full.item).recall);
    if constexpr (kHasGains<Config>) bounds = shared.factors_of(stage_full.item).bounds;
  }

  // E^T = (V^T - S^T K^T e^c) T^T. The subtraction comes before the rounding, since v and what the
  // state recalls may nearly cancel.
  DEVICE void start_solve(u32 item) {
    Operand left[4];
    round_blocks<Element>(left, [&](int j, int e) {
      return values[j].value[e] - recall(j, e) * chain_sum[j].value[e];
    });
    common::start_product_nt<Element>(chain_sum, left, &shared.stage(item).t);
  }

  DEVICE void finish_recall() {
    if constexpr (kHasGains<Config>) {
      gains.choose(bounds, packed_values);
      recall = recall * gains.state_to_errors();
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Operand packed =
          kHasGains<Config> ? gains.to_errors(packed_values[j]) : packed_values[j];
      values[j] = make_block([&](int e) { return common::widen_element<Element>(packed, e); });
    }
    ptx::pin(values);
    finish<0>(chain_sum);
  }

  DEVICE void begin(u32 item) {
    this->start_first_recall(item);
    load_for_solve(shared.stage_full.try_wait(item));
    finish_recall();
  }

  // A step of the serial chain alone. It calls store() while the write runs.
  template <class Store>
  DEVICE void advance_state(u32 item, u32 next, Store store) {
    const Factors& factors = shared.factors_of(item);
    const TokenValues write = this->write_factors(factors);
    const float chunk_decay = factors.chunk_decay;
    start_solve(item);
    this->scale_state(this->decay_factor(chunk_decay));
    const WaitToken keys_full = shared.keys_full.try_wait(next);
    finish<0>(chain_sum);
    this->start_write(item, write);

    store();
    const WaitToken stage_full = shared.stage_full.try_wait(next);
    this->template start_next_recall<0>(item, keys_full);
    load_for_solve(stage_full);
    this->release_stage(item);
    finish_recall();
  }
};

// Pass::kOutput. A step issues its products in this order:
//
//     solve | S^T Q^T | write | O^T += E^T P^T | the next chunk's recall
template <class Config>
struct OutputScan : ForwardChain<Config> {
  using Element = typename Config::Element;
  using Base = ForwardChain<Config>;
  using Base::Base, Base::job, Base::shared, Base::chain_sum, Base::state, Base::rounded_state;

  // Without norms these are the recall factors times the scale. They are then computed rather than
  // loaded, since shared-memory bandwidth is scarcer than multiplies.
  DEVICE TokenValues query_factors(const Factors& factors) const {
    if constexpr (Config::kNormalize && kHasGains<Config>)
      return TokenValues(factors.query) * this->gains.state_to_errors();
    if constexpr (Config::kNormalize) return TokenValues(factors.query);
    if constexpr (kHasGains<Config>) return this->recall;
    const float scale = query_scale_of(job.call);
    TokenValues query;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      query.block[j] = this->recall.block[j] * common::ColumnValues{scale, scale, scale, scale};
    }
    return query;
  }

  // With gains, what the output's sums have yet to be multiplied by.
  DEVICE float output_factor(u32 chunk) const {
    if constexpr (Config::kScaledOutput) {
      const u64 row = u64(chunk) * job.call.value_heads + job.head;
      this->output_scales[row * (kHeadSize / 16) + job.first_column / 16 + this->warp] =
          inverse_of_power(this->gains.errors);
    }
    if constexpr (!kHasGains<Config>)
      return 1.f;
    else
      return remaining_scale_of(job.call) * this->gains.template errors_to_output<Config>();
  }

  DEVICE void step(u32 item, u32 next, int chunk) {
    Stage& stage = shared.stage(item);
    const Factors& factors = shared.factors_of(item);

    const TokenValues write = this->write_factors(factors);
    const float chunk_decay = factors.chunk_decay;
    Accumulator output[4];
    this->start_solve(item);
    common::continue_product_nt<Element, false>(output, rounded_state, &stage.q);
    const TokenValues query = query_factors(factors);
    this->scale_state(this->decay_factor(chunk_decay));
    finish<1>(chain_sum);
    this->start_write(item, write);

    Operand error[4];
    round_blocks<Element>(error, [&](int j, int e) { return chain_sum[j].value[e]; });
    const WaitToken keys_full = shared.keys_full.try_wait(next);
    finish<1>(output);
#pragma unroll
    for (int j = 0; j < 4; ++j) output[j] = scale_columns(output[j], query.block[j]);
    common::start_product_nt<Element, true>(output, error, &stage.p);
    const WaitToken stage_full = shared.stage_full.try_wait(next);
    this->template start_next_recall<1>(item, keys_full);

    this->load_for_solve(stage_full);
    finish<1>(output);
    const float factor = output_factor(chunk);
    this->store_output(item, chunk, [&](int j, int e) {
      return kHasGains<Config> ? output[j].value[e] * factor : output[j].value[e];
    });
    this->release_stage(item);
    this->finish_recall();
  }
};

// Pass::kTransitions and Pass::kErrors, which read no Q and run only the serial chain.
template <class Config>
struct StateScan : ForwardChain<Config> {
  using ForwardChain<Config>::ForwardChain;

  DEVICE void step(u32 item, u32 next, int chunk) {
    this->advance_state(item, next, [&] {
      if (Config::kPass == Pass::kErrors && chunk % 2 == 0) this->save_checkpoint(chunk);
      this->store_errors(item, chunk);
    });
  }
};

}  // namespace gdn::sm90
