// The product of product.cuh on wgmma and TMA (9.0), for two operands of the same 16-bit type or of
// int8. A 16-bit operand may be dense along its rows instead of its terms.
//
// Blocks are persistent and take tiles of c in turn. A step is 128 bytes of each row.
//
//     consumers   a warpgroup for each 64 rows   multiply, then store their sums
//     producer    a thread of one more warp      loads up to kStages steps ahead, across tiles
//
//     barrier   arrivals                       waited on by
//     full      the producer and TMA's bytes   the consumers
//     empty     each consumer warp             the producer
//
// TMA fills what lies outside an operand with zeros, so ragged sizes need no special loads. Sums
// are float32 or int32.
#pragma once

#include "common/ring.cuh"
#include "common/tile.cuh"
#include "matmul/fused_rows.cuh"
#include "matmul/product.cuh"
#include "matmul/rows.cuh"
#include "matmul/tensor_map.cuh"
#include "matmul/unload.cuh"
#include "ptx/barrier.cuh"
#include "ptx/pdl.cuh"
#include "ptx/registers.cuh"

namespace matmul::tiled_wgmma {

// The widest tile needs more registers for its consumers. They take them from the producer, which
// must be a full warpgroup to give them up.
template <class Config>
constexpr bool kLarge = Config::kColumns == 256;
template <class Config>
constexpr int kConsumerRegisters = kFused<typename Config::Epilogue> ? 232 : 224;
template <class Config>
constexpr int kConsumerWarps = Config::kRows / 16;
template <class Config>
constexpr int kThreads = 32 * (kConsumerWarps<Config> + (kLarge<Config> ? 4 : 1));

template <class Config>
using StepTile = Tile<Config, 128 / sizeof(typename Config::Left)>;

template <class Config>
struct Shared {
  struct Stage {
    common::Tile a[Config::kRows / 64], b[Config::kColumns / 64];
  } stages[Config::kStages];
  Unloader<ptx::SumOf<typename Config::Left>> unloaders[kConsumerWarps<Config>];
  common::BarrierRing<Config::kStages> full, empty;
};

// A TMA box is at most 128 bytes wide, so an operand with dense rows needs a box for each 64 rows.
template <bool kByRows, int kTiles>
DEVICE void load_operand(common::Tile (&tiles)[kTiles], const ptx::TensorMap& map,
                         ptx::Coordinates corner, ptx::Mbarrier& full) {
#pragma unroll
  for (int i = 0; i < (kByRows ? kTiles : 1); ++i, corner.at[0] += 64) {
    ptx::load_box(&tiles[i], map, corner, full);
  }
}

// Loads a tile's steps. `count` is the number of steps loaded so far.
template <class Config, class Tile, class Stages>
DEVICE void load_steps(const Call<Config>& call, const Tile& tile, Stages& shared,
                       const ptx::TensorMap& a, const ptx::TensorMap& b, u32& count) {
  for (int step = 0; step < tile.steps; ++step, ++count) {
    auto& stage = shared.stages[count % Config::kStages];
    const ptx::Coordinates left = corner_of<Config::kLeftByRows>(call.a, tile, tile.row, step);
    const ptx::Coordinates right = corner_of<Config::kRightByRows>(call.b, tile, tile.column, step);
    if (count == 0) start_loading(a, b);
    shared.empty.wait_for_predecessor(count);
    ptx::arrive_expecting(shared.full[count], sizeof(stage));
    load_operand<Config::kLeftByRows>(stage.a, a, left, shared.full[count]);
    load_operand<Config::kRightByRows>(stage.b, b, right, shared.full[count]);
  }
}

template <class Tile, class Config>
DEVICE void produce(const Call<Config>& call, Shared<Config>& shared, const ptx::TensorMap& a,
                    const ptx::TensorMap& b) {
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x)
    load_steps(call, Tile(call, index), shared, a, b, count);
}

// Adds the producer's next `steps` steps to `sums`. `count` is the number of steps consumed so far.
// With kStaggered, the first warpgroup leads by as many steps as the stages allow. Where the sums
// are short, each then multiplies while the other stores.
template <class Config, bool kStaggered = false, class Stages, class Sums>
DEVICE void add_steps(Stages& shared, int warp, int steps, u32& count, Sums& sums) {
  const int meeting_step = warp < 4 ? min(steps, +Config::kStages) - 1 : 0;
  ptx::pin(sums);
  // A fused epilogue leaves no registers for the descriptors of several steps.
#pragma unroll(kFused<typename Config::Epilogue> ? 1 : 4)
  for (int step = 0; step < steps; ++step, ++count) {
    const auto& stage = shared.stages[count % Config::kStages];
    const u64 a = stage.a[warp / 4].descriptor(), b = stage.b->descriptor();
    if (kStaggered && Config::kRows == 128 && step == meeting_step) ptx::sync_threads<1, 256>();
    shared.full.wait(count);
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
    ptx::arrive(shared.empty[count - 1], step > 0 && lane() == 0);
  }
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  ptx::arrive(shared.empty[count - 1], steps > 0 && lane() == 0);
}

template <class Config>
DEVICE void consume(const Call<Config>& call, Shared<Config>& shared, int warp) {
  using Rows = RowWork<kConsumerWarps<Config>, true>;
  Rows::before_tiles(call.epilogue, warp);
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const StepTile<Config> tile(call, index);
    ptx::wait_for_previous_kernel();
    auto& unloader = shared.unloaders[warp];
    constexpr int kBlocks = Config::kColumns / 16;
    ptx::Sums<ptx::SumOf<typename Config::Left>> sums[kBlocks] = {};
    // In both cases, the epilogue's loads are under way during the products.
    if constexpr (kFused<typename Config::Epilogue>) {
      const auto writer = tile.writer();
      const FusedRows<kBlocks, decltype(tile.writer())> rows(writer, 16 * warp);
      add_steps<Config, true>(shared, warp, tile.steps, count, sums);
      rows.write(sums, unloader);
    } else {
      const auto store = tile.start_epilogue();
      const common::Quad scales = unloader.row_scales(store, 16 * warp);
      add_steps<Config>(shared, warp, tile.steps, count, sums);
      unloader.unload(sums, 16 * warp, 0, tile.writer(store), scales);
      Rows::after_storing(tile, warp);
    }
  }
}

// Initializes the barriers and starts the roles: producer(shared) and consumer(shared, warp).
template <class Config, class Producer, class Consumer>
DEVICE void run_roles(Producer producer, Consumer consumer) {
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const int warp = common::warp();
  if (threadIdx.x < Config::kStages) {
    ptx::mbarrier_init(shared.full[threadIdx.x], 1);
    ptx::mbarrier_init(shared.empty[threadIdx.x], kConsumerWarps<Config>);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (warp < kConsumerWarps<Config>) {
    if constexpr (kLarge<Config>) ptx::grow_registers<kConsumerRegisters<Config>>();
    consumer(shared, warp);
  } else {
    if constexpr (kLarge<Config>) ptx::shrink_registers<504 - 2 * kConsumerRegisters<Config>>();
    if (threadIdx.x == 32 * kConsumerWarps<Config>) producer(shared);
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call, const ptx::TensorMap& a, const ptx::TensorMap& b) {
  run_roles<Config>([&](auto& shared) { produce<StepTile<Config>>(call, shared, a, b); },
                    [&](auto& shared, int warp) { consume(call, shared, warp); });
}

}  // namespace matmul::tiled_wgmma
