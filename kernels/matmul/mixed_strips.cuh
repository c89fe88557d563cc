// The product of mixed_wgmma.cuh, with the same precision, for up to 256 terms of float32 and a b
// that is the same for every `outer` (9.0).
//
// With so short a sum, converting the codes for every tile would take shared-memory bandwidth from
// the products. Here a block owns a run of tiles down a strip of 256 columns, and converts the
// strip's codes once. That also decouples its two consumers, so one multiplies while the other
// stores.
//
//     consumer   a warpgroup for each 64 rows   converts half the codes; splits, multiplies, stores
//     producer   a thread for each consumer     loads that consumer's codes, then its floats
//
// Each consumer has its own stages, with their own `full` and `empty` barriers.
//
//     barrier   arrivals                       waited on by
//     full      the producer and TMA's bytes   the consumer
//     empty     each warp of the consumer      the producer
//     named 1   both consumers                 both, before and after they convert a strip's codes
//     named 2   both consumers                 both, to stagger them at the start of a strip
#pragma once

#include "matmul/mixed_wgmma.cuh"
#include "ptx/barrier.cuh"

namespace matmul::mixed_strips {

using mixed_wgmma::kTerms;

constexpr int kMaxSteps = 4, kCodeTiles = 4;
constexpr int kGroups = 2, kConsumerThreads = 128 * kGroups, kThreads = kConsumerThreads + 128;

template <class Config>
struct Shared {
  union Stage {
    mixed_wgmma::Floats<Config> floats;
    mixed_wgmma::RawCodes codes[kCodeTiles];
  } stages[kGroups][Config::kStages];
  common::Tile codes[kMaxSteps][kCodeTiles];
  common::BarrierRing<Config::kStages> full[kGroups], empty[kGroups];
  alignas(8) float scales[kMaxSteps][mixed_wgmma::kScaled<Config> ? kTerms : 1];
};

// Calls visit(tile, new_strip) for the block's run of tiles. `new_strip` is true for the block's
// first tile in each strip.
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
DEVICE void produce(const Call<Config>& call, Shared<Config>& shared, int group,
                    const ptx::TensorMap& a, const ptx::TensorMap& b) {
  u32 count = 0;
  const auto fill = [&](auto start) {
    auto& stage = shared.stages[group][count % Config::kStages];
    shared.empty[group].wait_for_predecessor(count);
    ptx::arrive_expecting(shared.full[group][count], sizeof(stage));
    start(stage, shared.full[group][count++]);
  };
  start_loading(a, b);
  each_tile(call, [&](const auto& tile, bool new_strip) {
    for (int step = group; new_strip && step < tile.steps; step += kGroups) {
      const ptx::Coordinates corner =
          corner_of<Config::kRightByRows>(call.b, tile, tile.column, step);
      fill([&](auto& stage, auto& full) {
        mixed_wgmma::load_codes<Config>(stage.codes, b, corner, full);
      });
    }
    for (int step = 0; step < tile.steps; ++step) {
      const ptx::Coordinates corner =
          corner_of<Config::kLeftByRows>(call.a, tile, tile.row + 64 * group, step);
      fill([&](auto& stage, auto& full) {
        mixed_wgmma::load_floats(stage.floats, a, corner, full);
      });
    }
  });
}

template <class Config>
DEVICE void consume(const Call<Config>& call, Shared<Config>& shared, int warp) {
  const int group = warp / 4;
  auto &full = shared.full[group], &empty = shared.empty[group];
  u32 count = 0;
  const auto next_stage = [&]() -> const auto& {
    full.wait(count);
    return shared.stages[group][count % Config::kStages];
  };
  ptx::wait_for_previous_kernel();
  each_tile(call, [&](const auto& tile, bool new_strip) {
    if (new_strip) {
      ptx::sync_threads<1, kConsumerThreads>();
      if constexpr (mixed_wgmma::kScaled<Config>) {
        static_assert(kMaxSteps * kTerms == kConsumerThreads);
        shared.scales[threadIdx.x / kTerms][threadIdx.x % kTerms] =
            call.epilogue.term_scales[0].load_padded(threadIdx.x, call.terms);
      }
      for (int step = group; step < tile.steps; step += kGroups, ++count) {
        mixed_wgmma::convert_codes<Config>(next_stage().codes, shared.codes[step], [] {});
        __syncwarp();
        ptx::arrive(empty[count], lane() == 0);
      }
      ptx::sync_threads<1, kConsumerThreads>();
    }
    // Consumer 1 starts when consumer 0 has its first tile's sums, and stays about that far behind.
    if (new_strip && group == 1) ptx::sync_threads<2, kConsumerThreads>();
    const auto writer = tile.writer(tile.start_epilogue());
    ptx::Accumulator sums[1][Config::kColumns / 16] = {};
    for (int step = 0; step < tile.steps; ++step, ++count) {
      ptx::Operand limbs[4 * Config::kLimbs];
      mixed_wgmma::load_limbs<Config>(limbs, next_stage().floats, shared.scales[step], warp);
      ptx::pin(limbs);
      mixed_wgmma::add_step<Config>(sums, limbs, shared.codes[step], empty[count]);
    }
    if (new_strip && group == 0) ptx::sync_threads<2, kConsumerThreads>();
    mixed_wgmma::store(sums, warp, writer);
  });
}

template <class Config>
DEVICE void run(const Call<Config>& call, const ptx::TensorMap& a, const ptx::TensorMap& b) {
  static_assert(Config::kRows == 64 * kGroups && Config::kColumns == 64 * kCodeTiles);
  static_assert(kSame<typename Config::Left, float>);
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const int warp = common::warp();
  if (warp < kGroups && lane() < Config::kStages) {
    ptx::mbarrier_init(shared.full[warp][lane()], 1);
    ptx::mbarrier_init(shared.empty[warp][lane()], 4);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (warp < 4 * kGroups) {
    ptx::grow_registers<224>();
    consume(call, shared, warp);
  } else {
    ptx::shrink_registers<56>();
    if (warp % 4 < kGroups && lane() == 0) produce(call, shared, warp % 4, a, b);
  }
}

}  // namespace matmul::mixed_strips
