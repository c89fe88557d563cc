// The product of product.cuh on wgmma and TMA (9.0), for operands of one 16-bit type or int8. A
// 16-bit operand may be dense along its rows instead of its terms.
//
// Blocks stay resident and take tiles in turn. A step is 128 bytes of each row.
//
//     one warpgroup for each 64 rows   multiplies, then stores its sums
//     one more warp                    loads, up to kStages steps ahead and on into the next tile
//
//     barrier   arrivals                   waited on by
//     loaded    the loader + the bytes     the multiplying warps
//     free      each multiplying warp      the loader
//
// TMA fills what lies outside an operand with zeros, which is all that ragged sizes need. Sums are
// float32 or int32.
#pragma once

#include "common/ring.cuh"
#include "common/tile.cuh"
#include "matmul/product.cuh"
#include "matmul/tensor_map.cuh"
#include "matmul/unload.cuh"
#include "ptx/pdl.cuh"
#include "ptx/registers.cuh"

namespace matmul::tiled_wgmma {

// In the widest tile the loader is part of a whole warpgroup, whose registers the others take.
template <class Config>
constexpr bool kLarge = Config::kColumns == 256;
template <class Config>
constexpr int kMultiplyingWarps = Config::kRows / 16;
template <class Config>
constexpr int kThreads = 32 * (kMultiplyingWarps<Config> + (kLarge<Config> ? 4 : 1));

template <class Config>
using StepTile = Tile<Config, 128 / sizeof(typename Config::Left)>;

template <class Config>
struct Shared {
  struct Stage {
    common::Tile a[Config::kRows / 64], b[Config::kColumns / 64];
  } stages[Config::kStages];
  Unloader<ptx::SumOf<typename Config::Left>> unloaders[kMultiplyingWarps<Config>];
  common::BarrierRing<Config::kStages> loaded, free;
};

// A box is at most 128 bytes wide, so an operand with dense rows takes one for each tile.
template <bool kByRows, int kTiles>
DEVICE void load_operand(common::Tile (&tiles)[kTiles], const ptx::TensorMap& map,
                         ptx::Corner corner, ptx::Mbarrier& loaded) {
#pragma unroll
  for (int i = 0; i < (kByRows ? kTiles : 1); ++i, corner.at[0] += 64) {
    ptx::load_box(&tiles[i], map, corner, loaded);
  }
}

template <class Tile, class Config>
DEVICE void load(const Call<Config>& call, Shared<Config>& shared, const ptx::TensorMap& a,
                 const ptx::TensorMap& b) {
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Tile tile(call, index);
    for (int step = 0; step < tile.steps; ++step, ++count) {
      auto& stage = shared.stages[count % Config::kStages];
      const ptx::Corner left = corner_of<Config::kLeftByRows>(call.a, tile, tile.row, step);
      const ptx::Corner right = corner_of<Config::kRightByRows>(call.b, tile, tile.column, step);
      if (count == 0) start_loading(a, b);
      shared.free.wait_for_predecessor(count);
      ptx::arrive_expecting(shared.loaded[count], sizeof(stage));
      load_operand<Config::kLeftByRows>(stage.a, a, left, shared.loaded[count]);
      load_operand<Config::kRightByRows>(stage.b, b, right, shared.loaded[count]);
    }
  }
}

// Adds the next `steps` of the loader's to the sums. `count` is the number taken so far.
template <class Config, class Sums>
DEVICE void add_steps(Shared<Config>& shared, int warp, int steps, u32& count, Sums& sums) {
  ptx::pin(sums);
  for (int step = 0; step < steps; ++step, ++count) {
    const auto& stage = shared.stages[count % Config::kStages];
    const u64 a = stage.a[warp / 4].descriptor(), b = stage.b->descriptor();
    shared.loaded.wait(count);
    ptx::wgmma_fence();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      ptx::wgmma_nt<typename Config::Left, true, Config::kLeftByRows, Config::kRightByRows>(
          sums, a + common::Tile::term_step(Config::kLeftByRows, j),
          b + common::Tile::term_step(Config::kRightByRows, j));
    }
    ptx::wgmma_commit();
    // One step stays in flight, so the tensor cores never wait for a barrier.
    ptx::wgmma_wait<1>();
    ptx::arrive(shared.free[count - 1], step > 0 && lane() == 0);
  }
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  ptx::arrive(shared.free[count - 1], steps > 0 && lane() == 0);
}

template <class Config>
DEVICE void multiply(const Call<Config>& call, Shared<Config>& shared, int warp) {
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const StepTile<Config> tile(call, index);
    ptx::wait_for_previous_kernel();
    const auto store = tile.start_epilogue();
    ptx::Sums<ptx::SumOf<typename Config::Left>> sums[Config::kColumns / 16] = {};
    add_steps(shared, warp, tile.steps, count, sums);
    shared.unloaders[warp].unload(sums, 16 * warp, 0, tile.writer(store));
  }
}

// The loader takes the steps of each Tile; the other warps call multiplying(shared, warp).
template <class Tile, class Config, class Role>
DEVICE void run_roles(const Call<Config>& call, const ptx::TensorMap& a, const ptx::TensorMap& b,
                      Role multiplying) {
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const int warp = common::warp();
  if (threadIdx.x < Config::kStages) {
    ptx::mbarrier_init(shared.loaded[threadIdx.x], 1);
    ptx::mbarrier_init(shared.free[threadIdx.x], kMultiplyingWarps<Config>);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (warp < kMultiplyingWarps<Config>) {
    if constexpr (kLarge<Config>) ptx::grow_registers<224>();
    multiplying(shared, warp);
  } else {
    if constexpr (kLarge<Config>) ptx::shrink_registers<56>();
    if (threadIdx.x == 32 * kMultiplyingWarps<Config>) load<Tile>(call, shared, a, b);
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call, const ptx::TensorMap& a, const ptx::TensorMap& b) {
  run_roles<StepTile<Config>>(call, a, b,
                              [&](auto& shared, int warp) { multiply(call, shared, warp); });
}

}  // namespace matmul::tiled_wgmma
