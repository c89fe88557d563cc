// The warpgroup of chunk_mma that carries the state from chunk to chunk.
//
// It holds everything transposed, value columns as rows; warp w has columns 16w to 16w + 15.
// Each result is then the next product's register operand, and the serial chain
//
//     S^T K^T  ->  Delta^T = (V^T - S^T K^T e^c) M^T  ->  S^T += Delta^T e^(c_last - c) K
//
// never passes through shared memory. O^T's two products and its way out fill the chain's gaps.
#pragma once

#include "gdn/hopper/shared.cuh"
#include "ptx/tma.cuh"

namespace gdn::hopper {

template <class Config>
class Scan {
  using Element = typename Config::Element;

  const Job<Config>& job;
  Shared& shared;
  const int warp;
  Accumulator state[8];
  Operand rounded_state[8];
  Accumulator output[4] = {};
  Accumulator chain[4] = {};  // S^T K^T, then Delta^T

 public:
  DEVICE Scan(const Job<Config>& job, Shared& shared, int warp)
      : job(job), shared(shared), warp(warp) {
    job.template load_state<Config::kKeySize>([&](auto visit) { each_element(visit); });
    round_state();
  }

  // kFirst is a template argument because ptxas drains the products in flight at such a branch.
  template <bool kFirst>
  DEVICE void step(int chunk) {
    Stage& stage = shared.stage(chunk);
    const Factors& factors = shared.factors_of(chunk);

    shared.keys_loaded.wait(chunk);
    common::start_product_nt<Element>(chain, rounded_state, stage.k);
    if constexpr (!kFirst) emit(chunk - 1);
    common::start_product_nt<Element>(output, rounded_state, stage.q);

    shared.values_loaded.wait(chunk);
    shared.prepared.wait(chunk);
    Operand left[4];
    common::ColumnValues factor[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      left[j] = shared.values_of(chunk).load_transposed(j, warp);
      factor[j] = factors.key_from_start.for_block(j);
    }
    const float whole_chunk = factors.whole_chunk;
    ptx::wgmma_wait<1>();
    ptx::pin(chain);
    // Subtracted before rounding: v and what the state recalls may nearly cancel.
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      left[j] = round_block<Element>(make_block([&](int e) {
        return common::widen_element<Element>(left[j], e) - factor[j](e) * chain[j].value[e];
      }));
    }
    ptx::pin(left);
    common::start_product_nt<Element>(chain, left, &stage.m);

#pragma unroll
    for (int j = 0; j < 8; ++j) {
      state[j] = make_block([&](int e) { return state[j].value[e] * whole_chunk; });
    }
    ptx::pin(state);
#pragma unroll
    for (int j = 0; j < 4; ++j) factor[j] = factors.key_to_end.for_block(j);
    ptx::wgmma_wait<0>();
    ptx::pin(chain);
    ptx::pin(output);
#pragma unroll
    for (int j = 0; j < 4; ++j) left[j] = round_block<Element>(scale_columns(chain[j], factor[j]));
    ptx::pin(left);
    common::start_product_nn<Element>(state, left, stage.k);

    Operand delta[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      delta[j] = round_block<Element>(chain[j]);
      output[j] = scale_columns(output[j], factors.query_from_start.for_block(j));
    }
    ptx::pin(delta);
    common::start_product_nt<Element, true>(output, delta, &stage.p);

    ptx::wgmma_wait<1>();
    ptx::pin(state);
    round_state();
    ptx::wgmma_wait<0>();
    ptx::pin(output);
    __syncwarp();
    ptx::arrive(shared.stage_free[chunk]);
    ptx::arrive_at(rank() ^ 1, shared.stage_free[chunk], lane() == 0);
  }

  // Hands a chunk's O to the values warp or, if TMA cannot store it, writes it out.
  DEVICE void emit(int chunk) {
    const auto scaled = [&](int j) {
      return make_block([&](int e) { return output[j].value[e] * job.call.scale; });
    };
    if constexpr (Config::kTiledOutput) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        shared.values_of(chunk).store_transposed(j, warp, round_block<Element>(scaled(j)));
      }
      ptx::fence_async_proxy();
    } else {
      const auto out = job.out().from(chunk * kChunk);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int j = i / 8, e = i % 8, t = 16 * j + fragment_column(e);
        out[t].store_if(t < job.length - chunk * kChunk, column(e), scaled(j).value[e]);
      }
    }
    __syncwarp();
    ptx::arrive(shared.output_ready[chunk], lane() == 0);
  }

  DEVICE void store_state() {
    job.template store_state<Config::kKeySize>([&](auto visit) { each_element(visit); });
  }

 private:
  template <class Visit>
  DEVICE void each_element(Visit visit) {
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int j = i / 8, e = i % 8;
      visit(16 * j + fragment_column(e), column(e), state[j].value[e]);
    }
  }

  DEVICE int column(int element) const {
    return job.first_column + 16 * warp + fragment_row(element);
  }

  DEVICE void round_state() {
#pragma unroll
    for (int j = 0; j < 8; ++j) rounded_state[j] = round_block<Element>(state[j]);
    ptx::pin(rounded_state);
  }
};

template <class Config>
DEVICE void scan(const Job<Config>& job, Shared& shared, int warp) {
  Scan<Config> scan(job, shared, warp);
  const int chunks = chunk_count(job);
  if (chunks > 0) {
    scan.template step<true>(0);
    for (int chunk = 1; chunk < chunks; ++chunk) scan.template step<false>(chunk);
    scan.emit(chunks - 1);
  }
  scan.store_state();
}

}  // namespace gdn::hopper
