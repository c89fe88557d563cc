// The sum of two products in one pass over c, for a fused epilogue (9.0):
//
//     c = epilogue(a b^T + a' b'^T)
//
// It is tiled_wgmma.cuh with the second product's steps after the first's. The two have the same
// tiles, but their own terms and strides. Both operands of the second are dense along their terms.
#pragma once

#include "matmul/tiled_wgmma.cuh"

namespace matmul::two_products {

using namespace tiled_wgmma;

template <class Config>
struct Second : Config {
  static constexpr bool kLeftByRows = false, kRightByRows = false;
};

template <class Config>
DEVICE void run(const Call<Config>& first, const ptx::TensorMap& a, const ptx::TensorMap& b,
                const Call<Second<Config>>& second, const ptx::TensorMap& second_a,
                const ptx::TensorMap& second_b) {
  using FirstTile = StepTile<Config>;
  using SecondTile = StepTile<Second<Config>>;
  const auto producer = [&](auto& shared) {
    u32 count = 0;
    for (u32 index = blockIdx.x; index < u32(first.tiles); index += gridDim.x) {
      load_steps(first, FirstTile(first, index), shared, a, b, count);
      load_steps(second, SecondTile(second, index), shared, second_a, second_b, count);
    }
  };
  const auto consumer = [&](auto& shared, int warp) {
    constexpr int kBlocks = Config::kColumns / 16;
    const int second_steps = SecondTile(second, 0).steps;
    u32 count = 0;
    ptx::wait_for_previous_kernel();
    for (u32 index = blockIdx.x; index < u32(first.tiles); index += gridDim.x) {
      const FirstTile tile(first, index);
      const auto writer = tile.writer();
      const FusedRows<kBlocks, decltype(tile.writer())> rows(writer, 16 * warp);
      ptx::Accumulator sums[kBlocks] = {};
      add_steps<Config, true>(shared, warp, tile.steps, count, sums);
      add_steps<Second<Config>>(shared, warp, second_steps, count, sums);
      rows.write(sums, shared.unloaders[warp]);
    }
  };
  run_roles<Config>(producer, consumer);
}

}  // namespace matmul::two_products
