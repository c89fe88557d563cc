// The lower triangle of a a^T for up to 512 rows of bfloat16, on wgmma and TMA (9.0). The
// parameters are those of product.cuh, with b = a. Sums are float32, and are rounded once to c,
// which is bfloat16. Its rows must consist of complete, aligned pairs.
//
// Rectangular tiles would compute 48 of the 64 squares of 64 x 64, and share them unevenly among
// the blocks. The result is symmetric, so 36 are enough: with the eight bands of 64 rows in a
// circle, multiply each band by itself and the three before it, and one band of each opposite pair
// by the other. A block owns two bands at a time, `first` and the next, which makes nine squares.
// It stores a square that lies above the diagonal as its transpose.
//
//     slot of a stage    0   1   2   3   4   5      holds band (first - 4 + slot) mod 8
//     warpgroup 0        o   x   x   x   x          multiplies slot 4 by these
//     warpgroup 1            o   x   x   x   x      multiplies slot 5 by these
//
// The opposite band, o, falls to warpgroup 1 in a matrix's first two blocks, and to warpgroup 0 in
// its last two. The roles and barriers are those of tiled_wgmma.cuh.
#pragma once

#include "common/ring.cuh"
#include "common/tile.cuh"
#include "matmul/product.cuh"
#include "matmul/tensor_map.cuh"
#include "ptx/registers.cuh"

namespace matmul::gram {

constexpr int kBand = 64, kRows = 8 * kBand, kSlots = 6;
constexpr int kConsumerWarps = 8, kThreads = 32 * kConsumerWarps + 128;

template <class Config>
struct Shared {
  common::Tile stages[Config::kStages][kSlots];
  common::BarrierRing<Config::kStages> full, empty;
};

template <class Config>
struct Bands : Tile<Config, 64> {
  using Tile<Config, 64>::Tile;

  DEVICE int first_row(int slot) const { return u32(this->row + (4 + slot) * kBand) % kRows; }
  DEVICE int group_with_opposite() const { return this->row < kRows / 2; }
};

template <class Config>
DEVICE void produce(const Call<Config>& call, Shared<Config>& shared, const ptx::TensorMap& a) {
  u32 count = 0;
  start_loading(a, a);
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Bands<Config> bands(call, index);
    // Slot 0 is needed only if warpgroup 0 takes the opposite band.
    const int first_slot = bands.group_with_opposite();
    for (int step = 0; step < bands.steps; ++step, ++count) {
      ptx::Coordinates corner = corner_of<false>(call.a, bands, 0, step);
      shared.empty.wait_for_predecessor(count);
      ptx::arrive_expecting(shared.full[count], (kSlots - first_slot) * sizeof(common::Tile));
      for (int slot = first_slot; slot < kSlots; ++slot) {
        corner.at[1] = bands.first_row(slot);
        ptx::load_box(&shared.stages[count % Config::kStages][slot], a, corner, shared.full[count]);
      }
    }
  }
}

// Stores the warp's 16 rows, from row `top` on, of the squares whose columns are the bands in
// `slot` and the slots after it.
template <class Config, int kBlocks>
DEVICE void store(const Bands<Config>& bands, const ptx::Accumulator (&sums)[kBlocks], int top,
                  int slot) {
  const auto c = bands.call.c[bands.split][bands.outer][bands.inner];
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    const int left = bands.first_row(slot + j / 4) + j % 4 * 16;
    const bool above = left / kBand > top / kBand;
    ptx::Operand block = common::round_block<BFloat16>(sums[j]);
    if (above) block = ptx::transpose_matrices(block);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int down = top + i % 2 * 8, across = left + i / 2 * 8;
      const int row = (above ? across : down) + common::fragment_row(0);
      const int column = (above ? down : across) + common::fragment_column(0);
      if (max(row, column) < bands.call.rows) (u32&)c[row].data[column] = block.pair[i];
    }
  }
}

template <bool kOpposite, class Config>
DEVICE void consume(const Bands<Config>& bands, Shared<Config>& shared, int warp, u32& count) {
  const int group = warp / 4;
  ptx::Accumulator near[16] = {}, opposite[4] = {};
  ptx::pin(near);
  if constexpr (kOpposite) ptx::pin(opposite);
  // NVRTC 12.6 to 13.2 spill registers if they unroll this loop.
#pragma unroll 1
  for (int step = 0; step < bands.steps; ++step, ++count) {
    const u64 slots = shared.stages[count % Config::kStages][group].descriptor();
    shared.full.wait(count);
    ptx::wgmma_fence();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto at = [&](int slot) { return slots + common::Tile::column_step(4 * slot + j); };
      ptx::wgmma_nt<BFloat16, true>(near, at(4), at(1));
      if constexpr (kOpposite) ptx::wgmma_nt<BFloat16, true>(opposite, at(4), at(0));
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    ptx::arrive(shared.empty[count - 1], step > 0 && lane() == 0);
  }
  ptx::wgmma_wait<0>();
  ptx::pin(near);
  if constexpr (kOpposite) ptx::pin(opposite);
  ptx::arrive(shared.empty[count - 1], bands.steps > 0 && lane() == 0);
  store(bands, near, bands.row + 16 * warp, group + 1);
  if constexpr (kOpposite) store(bands, opposite, bands.row + 16 * warp, group);
}

template <class Config>
DEVICE void run(const Call<Config>& call, const ptx::TensorMap& a) {
  static_assert(Config::kRows == 2 * kBand && Config::kColumns == kRows);
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const int warp = common::warp();
  if (threadIdx.x < Config::kStages) {
    ptx::mbarrier_init(shared.full[threadIdx.x], 1);
    ptx::mbarrier_init(shared.empty[threadIdx.x], kConsumerWarps);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<56>();
    if (threadIdx.x == 32 * kConsumerWarps) produce(call, shared, a);
    return;
  }
  ptx::grow_registers<224>();
  ptx::wait_for_previous_kernel();
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Bands<Config> bands(call, index);
    if (warp / 4 == bands.group_with_opposite()) {
      consume<true>(bands, shared, warp, count);
    } else {
      consume<false>(bands, shared, warp, count);
    }
  }
}

}  // namespace matmul::gram
