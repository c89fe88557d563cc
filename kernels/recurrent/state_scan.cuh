// Carries a state S through all chunks of a sequence (9.0). It stores a bfloat16 copy of S before
// each chunk, so that everything else can be done for all chunks at once. For a chunk of n tokens:
//
//     c[chunk] = S          S = d^n S + q^T x
//
// Forwards, S is rho and x is v, decayed to the chunk's end. In reverse, S is the gradient of rho,
// and x is the context's gradient G, decayed from the chunk's start.
//
// This is the product of matmul/tiled_wgmma.cuh with the tokens as terms, and it has the same roles
// and barriers. A block owns one tile of S at a time. S stays in the float32 accumulators, and is
// stored in float32 only once, at the end.
#pragma once

#include "matmul/tiled_wgmma.cuh"
#include "matmul/unload_rounded.cuh"
#include "recurrent/epilogue.cuh"
#include "recurrent/state_registers.cuh"

namespace recurrent::state_scan {

using matmul::tiled_wgmma::StepTile;

// In reverse, the producer loads the steps from the last to the first.
template <class Config>
struct Tile : StepTile<Config> {
  using StepTile<Config>::StepTile;

  DEVICE int term(int step) const {
    return 64 * (this->call.epilogue.reverse ? this->steps - 1 - step : step);
  }
};

template <class Config>
DEVICE void scan_chunks(const matmul::Call<Config>& call,
                        matmul::tiled_wgmma::Shared<Config>& shared, int warp) {
  const ScanEnds& ends = call.epilogue;
  const int chunks = ceil_div(call.terms, ends.chunk_tokens);
  const auto round = [](auto... quad) { common::store_rounded(quad...); };
  auto& unloader = shared.unloaders[warp];
  u32 count = 0;
  ptx::wait_for_previous_kernel();
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Tile<Config> tile(call, index);
    ptx::Accumulator state[Config::kColumns / 16] = {};
    if (ends.first.data) {
      load_state(state, ends.first[tile.outer][tile.inner], tile.row + 16 * warp, tile.column,
                 call.rows, call.columns);
    }
    for (int i = 0; i < chunks; ++i) {
      const int chunk = ends.reverse ? chunks - 1 - i : i;
      const int tokens = min(ends.chunk_tokens, call.terms - chunk * ends.chunk_tokens);
      const float decay = ends.decay.power(tile.inner, tokens);
      matmul::unload_rounded(state, tile, call.c[chunk][tile.outer][tile.inner], shared.unloaders,
                             warp);
#pragma unroll
      for (auto& block : state)
        block = common::make_block([&](int e) { return decay * block.value[e]; });
      matmul::tiled_wgmma::add_steps<Config>(shared, warp, ceil_div(tokens, 64), count, state);
    }
    if (ends.last.data) unloader.unload(state, 16 * warp, 0, tile.writer(round, ends.last));
  }
}

template <class Config>
DEVICE void run(const matmul::Call<Config>& call, const ptx::TensorMap& q,
                const ptx::TensorMap& x) {
  matmul::tiled_wgmma::run_roles<Config>(
      [&](auto& shared) { matmul::tiled_wgmma::produce<Tile<Config>>(call, shared, q, x); },
      [&](auto& shared, int warp) { scan_chunks(call, shared, warp); });
}

}  // namespace recurrent::state_scan
