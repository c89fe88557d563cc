// The query's gradient in chunks whose states are known (9.0). With rho the state before a chunk of
// n tokens, A the gradient of the state after it, G the context's gradient and W as in mask.cuh:
//
//     dQ = d^t (G rho^T)  +  W Q  +  (d^(n - t) V) A^T
//          earlier tokens    own     later tokens
//
// It is matmul/tiled_wgmma.cuh with the steps of three products in one set of accumulators.
//
// The decay's gradient (decay_grad.cuh) needs two dot products whose factors all pass through here:
//
//     q_t . (G rho^T)_t    A warpgroup's rows of Q are one step of `own`, so the tile starts there,
//                          and the sums meet that step before they are decayed.
//     rho . A              The i-th tile down starts both state products at their i-th step, and
//                          takes that step's share. Steps without a tile are left to decay_grad.
#pragma once

#include "matmul/tiled_wgmma.cuh"
#include "matmul/unload_rounded.cuh"
#include "recurrent/decay_grad.cuh"

namespace recurrent::query_gradient {

using namespace matmul::tiled_wgmma;
using ptx::Accumulator;
using ptx::Operand;

// The Config of a product with a state, whose operands are both dense along their terms.
template <class Config>
struct WithState : Config {
  static constexpr bool kRightByRows = false;
};

template <class Config>
struct Product {
  ptx::TensorMap a, b;
  matmul::Call<Config> call;
};

template <class Config>
struct Call {
  Product<WithState<Config>> earlier;
  Product<Config> own;
  Product<WithState<Config>> later;
  decay_grad::Partials partials;  // [warp, head, block]; a decay needs them
  Decay decay;
};

// A tile of any of the three products. Its steps start at `first` and wrap around.
struct Rotated {
  int outer, inner, row, column, steps, first;

  DEVICE int addend(int) const { return 0; }
  DEVICE int term(int step) const {
    return 64 * (first + step - (first + step < steps ? 0 : steps));
  }
};

template <class Config>
DEVICE void produce(const Call<Config>& call, Shared<Config>& shared) {
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.own.call.tiles); index += gridDim.x) {
    const StepTile<Config> tile(call.own.call, index);
    const auto load = [&](const auto& product, int first) {
      const int steps = ceil_div(product.call.terms, 64);
      if (first >= steps) first = 0;
      const Rotated rotated{tile.outer, tile.inner, tile.row, tile.column, steps, first};
      load_steps(product.call, rotated, shared, product.a, product.b, count);
    };
    load(call.earlier, tile.row / Config::kRows);
    load(call.own, tile.row / 64);
    load(call.later, tile.row / Config::kRows);
  }
}

// Waits for a step that the warp has yet to multiply, and gives access to its share of b: the
// warp's 16 rows of each 64 x 64 tile from `first_tile` on.
template <class Config>
DEVICE common::BlockRow look_ahead(Shared<Config>& shared, u32 step, int warp, int first_tile = 0) {
  shared.full.wait(step);
  return {shared.stages[step % Config::kStages].b + first_tile, warp % 4};
}

// Multiplies row t of the sums by d^t, and returns the lane's share of the derivative of
// sum(d^t q_t . sums_t) by d. The warp's rows start at token `top`.
template <int kBlocks>
DEVICE float decay_rows(Accumulator (&sums)[kBlocks], const common::BlockRow& q, const Decay& decay,
                        int head, int top) {
  // powf is slow, so a lane takes only one: d^t in lanes 0 to 15, and d^(t - 1) in the others.
  const float powers = decay.power(head, top + lane() % 16 - lane() / 16);
  float power[2], dot[2] = {}, share = 0.f;
#pragma unroll
  for (int i = 0; i < 2; ++i)
    power[i] = __shfl_sync(common::kAllLanes, powers, common::fragment_row(2 * i));
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    const Operand block = q.load(j);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int i = common::row_slot(e);
      dot[i] = fmaf(sums[j].value[e], common::widen_element<BFloat16>(block, e), dot[i]);
      sums[j].value[e] *= power[i];
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int r = common::fragment_row(2 * i);
    share = fmaf((top + r) * __shfl_sync(common::kAllLanes, powers, 16 + r), dot[i], share);
  }
  return share;
}

template <int kBlocks>
DEVICE float dot(const Operand (&held)[kBlocks], const common::BlockRow& other) {
  float sums[2] = {};
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    const Operand block = other.load(j);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      sums[e % 2] = fmaf(common::widen_element<BFloat16>(held[j], e),
                         common::widen_element<BFloat16>(block, e), sums[e % 2]);
    }
  }
  return sums[0] + sums[1];
}

// dQ is dense, so its rows consist of aligned vectors if their length is a multiple of eight.
template <class Config, int kBlocks>
DEVICE void store(const Accumulator (&sums)[kBlocks], const StepTile<Config>& tile,
                  Shared<Config>& shared, int warp) {
  const auto c = tile.call.c[0];
  if (tile.call.columns % 8 == 0) {
    matmul::unload_rounded(sums, tile, c[tile.outer][tile.inner], shared.unloaders, warp);
  } else {
    const auto round = [](auto... quad) { common::store_rounded(quad...); };
    shared.unloaders[warp].unload(sums, 16 * warp, 0, tile.writer(round, c));
  }
}

template <class Config>
DEVICE void consume(const Call<Config>& call, Shared<Config>& shared, int warp) {
  constexpr int kBlocks = Config::kColumns / 16, kStateBlocks = kBlocks / (Config::kRows / 64);
  const int group = warp / 4, state_steps = ceil_div(call.later.call.terms, 64);
  const int tokens = call.own.call.rows;
  const bool decays = call.decay.heads.data;
  u32 count = 0;
  const auto next_state = [&] { return look_ahead(shared, count, warp, group * kStateBlocks / 4); };
  ptx::wait_for_previous_kernel();
  for (u32 index = blockIdx.x; index < u32(call.own.call.tiles); index += gridDim.x) {
    const StepTile<Config> tile(call.own.call, index);
    const bool takes_states = decays && tile.row / Config::kRows < state_steps;
    const auto partial = [&]() -> float& { return call.partials[warp][tile.inner][blockIdx.x]; };
    Operand rho[kStateBlocks] = {};  // held until the same step of A arrives
    if (takes_states) {
      const auto rows = next_state();
#pragma unroll
      for (int j = 0; j < kStateBlocks; ++j) rho[j] = rows.load(j);
      ptx::fence_async_proxy();  // nothing else ends these loads before TMA refills their stage
    }
    float share = decays && lane() == 0 ? partial() : 0.f;
    Accumulator sums[kBlocks] = {};
    add_steps<WithState<Config>>(shared, warp, state_steps, count, sums);

    if (decays && tile.row + 64 * group < tokens) {
      const auto q = look_ahead(shared, count + group, warp);
      share += decay_rows(sums, q, call.decay, tile.inner, tile.row + 16 * warp);
    }
    add_steps<Config>(shared, warp, tile.steps, count, sums);

    if (takes_states) share += call.decay.derivative(tile.inner, tokens) * dot(rho, next_state());
    if (decays) {
      share = common::sum_lanes(share);
      if (lane() == 0) partial() = share;
    }
    add_steps<WithState<Config>>(shared, warp, state_steps, count, sums);
    store(sums, tile, shared, warp);
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  run_roles<Config>([&](auto& shared) { produce(call, shared); },
                    [&](auto& shared, int warp) { consume(call, shared, warp); });
}

}  // namespace recurrent::query_gradient
