// The product of mixed_wgmma.cuh for up to 256 terms, where all of `outer` shares b (9.0).
//
// With so short a sum, converting the codes for every tile takes the shared memory's time from the
// products. Here a block takes a run of tiles down a strip of 256 columns, and converts the strip's
// codes once. That also unties its two halves, so that one multiplies while the other stores.
//
//     one warpgroup for each 64 rows   converts half of the codes; splits, multiplies and stores
//     one thread for each of those     loads its codes and then its floats, into stages of its own
//
//     barrier   arrivals                 waited on by
//     loaded    the loader + the bytes   the warpgroup
//     free      each of its warps        the loader
#pragma once

#include "matmul/mixed_wgmma.cuh"
#include "ptx/barrier.cuh"

namespace matmul::mixed_strips {

using mixed_wgmma::kTerms;

constexpr int kMostSteps = 4, kCodeTiles = 4;
constexpr int kGroups = 2, kMultiplying = 128 * kGroups, kThreads = kMultiplying + 128;

template <class Config>
struct Shared {
  union Stage {
    mixed_wgmma::FloatTile floats[2];
    mixed_wgmma::RawCodes codes[kCodeTiles];
  } stages[kGroups][Config::kStages];
  common::Tile codes[kMostSteps][kCodeTiles];
  common::BarrierRing<Config::kStages> loaded[kGroups], free[kGroups];
};

// Calls visit(tile, whether it opens a strip for this block) for the block's run of tiles.
template <class Config, class Visit>
DEVICE void each_tile(const Call<Config>& call, Visit visit) {
  const u32 down = ceil_div(call.rows, Config::kRows),
            across = ceil_div(call.columns, Config::kColumns);
  const u32 run = ceil_div(call.tiles, gridDim.x), first = blockIdx.x * run;
  Tile<Config, kTerms> tile(call, 0);
  for (u32 index = first; index < min(first + run, u32(call.tiles)); ++index) {
    const u32 strip = index / (down * call.outers), within = index % (down * call.outers);
    tile.row = within % down * Config::kRows;
    tile.outer = within / down;
    tile.column = strip % across * Config::kColumns;
    tile.inner = strip / across;
    visit(tile, index == first || within == 0);
  }
}

template <class Config>
DEVICE void load(const Call<Config>& call, Shared<Config>& shared, int group,
                 const ptx::TensorMap& a, const ptx::TensorMap& b) {
  u32 count = 0;
  const auto fill = [&](auto start) {
    auto& stage = shared.stages[group][count % Config::kStages];
    shared.free[group].wait_for_predecessor(count);
    ptx::arrive_expecting(shared.loaded[group][count], sizeof(stage));
    start(stage, shared.loaded[group][count++]);
  };
  start_loading(a, b);
  each_tile(call, [&](const auto& tile, bool opens) {
    for (int step = group; opens && step < tile.steps; step += kGroups) {
      const ptx::Corner corner = corner_of<Config::kRightByRows>(call.b, tile, tile.column, step);
      fill([&](auto& stage, auto& loaded) {
        mixed_wgmma::load_codes<Config>(stage.codes, b, corner, loaded);
      });
    }
    for (int step = 0; step < tile.steps; ++step) {
      const ptx::Corner corner =
          corner_of<Config::kLeftByRows>(call.a, tile, tile.row + 64 * group, step);
      fill([&](auto& stage, auto& loaded) {
        mixed_wgmma::load_floats(stage.floats, a, corner, loaded);
      });
    }
  });
}

template <class Config>
DEVICE void multiply(const Call<Config>& call, Shared<Config>& shared, int warp) {
  const int group = warp / 4;
  auto &loaded = shared.loaded[group], &free = shared.free[group];
  u32 count = 0;
  const auto next_stage = [&]() -> const auto& {
    loaded.wait(count);
    return shared.stages[group][count % Config::kStages];
  };
  ptx::wait_for_previous_kernel();
  each_tile(call, [&](const auto& tile, bool opens) {
    if (opens) {
      ptx::sync_threads<1, kMultiplying>();
      for (int step = group; step < tile.steps; step += kGroups, ++count) {
        mixed_wgmma::convert_codes<Config>(next_stage().codes, shared.codes[step], [] {});
        __syncwarp();
        ptx::arrive(free[count], lane() == 0);
      }
      ptx::sync_threads<1, kMultiplying>();
    }
    // The second half starts when the first has its first sums, and stays about that far behind.
    if (opens && group == 1) ptx::sync_threads<2, kMultiplying>();
    const auto writer = tile.writer(tile.start_epilogue());
    ptx::Accumulator sums[1][Config::kColumns / 16] = {};
    for (int step = 0; step < tile.steps; ++step, ++count) {
      ptx::Operand limbs[4 * Config::kLimbs];
      mixed_wgmma::load_limbs<Config>(limbs, next_stage().floats, warp);
      ptx::pin(limbs);
      mixed_wgmma::add_step<Config>(sums, limbs, shared.codes[step], free[count]);
    }
    if (opens && group == 0) ptx::sync_threads<2, kMultiplying>();
    mixed_wgmma::store(sums, warp, writer);
  });
}

template <class Config>
DEVICE void run(const Call<Config>& call, const ptx::TensorMap& a, const ptx::TensorMap& b) {
  static_assert(Config::kRows == 64 * kGroups && Config::kColumns == 64 * kCodeTiles);
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const int warp = common::warp();
  if (warp < kGroups && lane() < Config::kStages) {
    ptx::mbarrier_init(shared.loaded[warp][lane()], 1);
    ptx::mbarrier_init(shared.free[warp][lane()], 4);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (warp < 4 * kGroups) {
    ptx::grow_registers<224>();
    multiply(call, shared, warp);
  } else {
    ptx::shrink_registers<56>();
    if (warp % 4 < kGroups && lane() == 0) load(call, shared, warp % 4, a, b);
  }
}

}  // namespace matmul::mixed_strips
