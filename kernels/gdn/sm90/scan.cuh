// The scan warpgroup's passes from the first chunk to the last.
#pragma once

#include "gdn/sm90/chain.cuh"

namespace gdn::sm90 {

template <class Config>
struct ForwardChain : Chain<Config> {
  using Element = typename Config::Element;
  using Chain<Config>::Chain, Chain<Config>::shared, Chain<Config>::link;

  Operand loaded[4];
  Accumulator values[4];
  TokenValues recall;

  DEVICE void load_for_solve(const WaitToken& prepared) {
    prepared.wait();
    this->load_values(prepared.item, loaded);
    recall = TokenValues(shared.factors_of(prepared.item).recall);
  }

  // E^T = (V^T - S^T K^T e^c) T^T, subtracted before rounding: v and what the state recalls may
  // nearly cancel.
  DEVICE void start_solve(u32 item) {
    Operand left[4];
    round_blocks<Element>(
        left, [&](int j, int e) { return values[j].value[e] - recall(j, e) * link[j].value[e]; });
    common::start_product_nt<Element>(link, left, &shared.stage(item).t);
  }

  DEVICE void finish_recall() {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      values[j] = make_block([&](int e) { return common::widen_element<Element>(loaded[j], e); });
    }
    ptx::pin(values);
    finish<0>(link);
  }

  DEVICE void begin(u32 item) {
    this->start_first_recall(item);
    load_for_solve(shared.prepared.try_wait(item));
    finish_recall();
  }
};

// Pass::kOutput. The tensor cores get, in turn:
//
//     solve | S^T Q^T | write | O^T += E^T P^T | the next chunk's recall
template <class Config>
struct OutputScan : ForwardChain<Config> {
  using Element = typename Config::Element;
  using Base = ForwardChain<Config>;
  using Base::Base, Base::job, Base::shared, Base::link, Base::state, Base::rounded_state;

  // Shared memory's bandwidth is scarcer than multiplications.
  DEVICE TokenValues query_factors(const Factors& factors) const {
    if constexpr (Config::kNormalize) return TokenValues(factors.query);
    const float scale = query_scale_of(job.call);
    TokenValues query;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      query.block[j] = this->recall.block[j] * common::ColumnValues{scale, scale, scale, scale};
    }
    return query;
  }

  DEVICE void step(u32 item, u32 next, int chunk) {
    Stage& stage = shared.stage(item);
    const Factors& factors = shared.factors_of(item);

    const TokenValues write(factors.write);
    const float whole_chunk = factors.whole_chunk;
    Accumulator output[4];
    this->start_solve(item);
    common::continue_product_nt<Element, false>(output, rounded_state, &stage.q);
    const TokenValues query = query_factors(factors);
    this->decay_state(whole_chunk);
    finish<1>(link);
    this->start_write(item, write);

    Operand error[4];
    round_blocks<Element>(error, [&](int j, int e) { return link[j].value[e]; });
    const WaitToken keys = shared.keys_loaded.try_wait(next);
    finish<1>(output);
#pragma unroll
    for (int j = 0; j < 4; ++j) output[j] = scale_columns(output[j], query.block[j]);
    common::start_product_nt<Element, true>(output, error, &stage.p);
    const WaitToken prepared = shared.prepared.try_wait(next);
    this->template start_next_recall<1>(item, keys);

    this->load_for_solve(prepared);
    finish<1>(output);
    this->emit(item, chunk, [&](int j, int e) {
      return kScalesOutput<Config> ? output[j].value[e] * job.call.scale : output[j].value[e];
    });
    this->free_stage(item);
    this->finish_recall();
  }
};

// Pass::kTransitions and Pass::kErrors: the chain alone.
template <class Config>
struct StateScan : ForwardChain<Config> {
  using Base = ForwardChain<Config>;
  using Base::Base, Base::shared, Base::link, Base::state;

  DEVICE void step(u32 item, u32 next, int chunk) {
    const Factors& factors = shared.factors_of(item);
    const TokenValues write(factors.write);
    const float whole_chunk = factors.whole_chunk;
    this->start_solve(item);
    this->decay_state(whole_chunk);
    const WaitToken keys = shared.keys_loaded.try_wait(next);
    finish<0>(link);
    this->start_write(item, write);

    if (Config::kPass == Pass::kErrors && chunk % 2 == 0) this->save_checkpoint(chunk);
    this->emit(item, chunk, [&](int j, int e) { return link[j].value[e]; });
    const WaitToken prepared = shared.prepared.try_wait(next);
    this->template start_next_recall<0>(item, keys);
    this->load_for_solve(prepared);
    this->free_stage(item);
    this->finish_recall();
  }
};

}  // namespace gdn::sm90
