// The scan warpgroup's Pass::kReverse. It carries dS, the gradient of the state, and gets dO in
// the place of V. With T = (I + diag(beta) N)^-1, and P without beta:
//
//     Z = T^T (P^T dO + e^(c_last - c) K dS)         which is dV over beta
//     dS = e^c_last dS + scale Q^T e^c dO - K^T e^c beta Z
//
// The tensor cores get, in turn:
//
//     half of dO^T e^c Q | solve | its other half | write | the next chunk's recall | its dO^T P
#pragma once

#include "gdn/sm90/chain.cuh"

namespace gdn::sm90 {

template <class Config>
struct ReverseScan : Chain<Config> {
  using Element = typename Config::Element;
  using Base = Chain<Config>;
  using Base::Base, Base::job, Base::shared, Base::link, Base::state;

  Accumulator within[4];   // dO^T P
  Operand weighted[2][2];  // dO^T e^c
  TokenValues recall;

  DEVICE void begin(u32 item) {
    this->start_first_recall(item);
    open(shared.prepared.try_wait(item), true);
    finish<0>(link);
    ptx::pin(within);
  }

  DEVICE void step(u32 item, u32 next, int chunk) {
    Stage& stage = shared.stage(item);
    const TokenValues write(shared.factors_of(item).write);
    common::start_product_nn<Element>(state, weighted[0], &stage.q);
    Operand left[4];
    round_blocks<Element>(left, [&](int j, int e) {
      return fmaf(recall(j, e), link[j].value[e], within[j].value[e]);
    });
    common::start_product_nn<Element, false>(link, left, &stage.t);
    common::continue_product_nn<Element>(state, weighted[1], &stage.q, 2);
    const WaitToken keys = shared.keys_loaded.try_wait(next);
    finish<1>(link);
    this->start_write(item, write);

    if (chunk % 2 == 1 || chunk == job.chunks - 1) this->save_checkpoint(chunk);
    this->emit(item, chunk, [&](int j, int e) { return link[j].value[e]; });
    const WaitToken prepared = shared.prepared.try_wait(next);
    this->template start_next_recall<0>(item, keys);
    open(prepared, next != item);
    this->free_stage(item);  // a last step still reads P, but in vain
    finish<0>(link);
    ptx::pin(within);
  }

 private:
  // What else precedes a chunk's solve, while its recall runs.
  DEVICE void open(const WaitToken& prepared, bool is_real) {
    const u32 item = prepared.item;
    const Factors& factors = shared.factors_of(item);
    Operand grad_out[4];
    prepared.wait();
    const float whole_chunk = factors.whole_chunk;
    this->load_values(item, grad_out);
    const TokenValues query(factors.query);
    recall = TokenValues(factors.recall);
    common::continue_product_nn<Element, false>(within, grad_out, &shared.stage(item).p);
    this->decay_state(is_real ? whole_chunk : 1.f);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      round_blocks<Element>(weighted[half], [&](int j, int e) {
        return common::widen_element<Element>(grad_out[2 * half + j], e) * query(2 * half + j, e);
      });
    }
  }
};

}  // namespace gdn::sm90
