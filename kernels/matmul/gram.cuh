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
//
// The launch may also compute a b^T in float32, for a second b that is dense along its rows. Tiles
// of that product hold 256 rows of b in slots 0 to 3, and run at the same time as the triangle's
// tiles of the same matrix, so that a comes from device memory only once.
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

// The Config of the second product. Its call has no tiles if there is none.
template <class Config>
struct Second : Config {
  using Output = float;
  static constexpr int kColumns = 4 * kBand;
};

template <class Config>
struct Bands : Tile<Config, 64> {
  using Tile<Config, 64>::Tile;

  DEVICE int first_row(int slot) const { return u32(this->row + (4 + slot) * kBand) % kRows; }
  DEVICE int group_with_opposite() const { return this->row < kRows / 2; }
};

// Calls triangle(bands) or product(tile) for each of the block's tiles. A matrix has a column of
// tiles for the triangle, and one for each 256 columns of the second product. The triangle's take
// an eighth longer, so a block takes the columns in turn, which keeps all blocks in step.
template <class Config, class Triangle, class Product>
DEVICE void each_tile(const Call<Config>& call, const Call<Second<Config>>& second,
                      Triangle triangle, Product product) {
  const u32 down = ceil_div(call.rows, Config::kRows), across = second.tiles / call.tiles + 1;
  for (u32 index = blockIdx.x; index < across * call.tiles; index += gridDim.x) {
    const u32 matrix = index / (down * across), start = matrix * down * across;
    const u32 row = index % down, wave = start / gridDim.x;
    const u32 column = ((index - start + start % gridDim.x) / down + wave) % across;
    if (column == 0) {
      triangle(Bands<Config>(call, matrix * down + row));
    } else {
      product(Tile<Second<Config>, 64>(second, (matrix * (across - 1) + column - 1) * down + row));
    }
  }
}

template <class Config>
DEVICE void produce(const Call<Config>& call, const Call<Second<Config>>& second,
                    Shared<Config>& shared, const ptx::TensorMap& a, const ptx::TensorMap& b) {
  u32 count = 0;
  // load(step, slots, barrier) fills the slots from `first` on.
  const auto load_steps = [&](int steps, int first, auto load) {
    for (int step = 0; step < steps; ++step, ++count) {
      shared.empty.wait_for_predecessor(count);
      ptx::arrive_expecting(shared.full[count], (kSlots - first) * sizeof(common::Tile));
      load(step, shared.stages[count % Config::kStages], shared.full[count]);
    }
  };
  const auto triangle = [&](const Bands<Config>& bands) {
    // Slot 0 is needed only if warpgroup 0 takes the opposite band.
    const int first = bands.group_with_opposite();
    load_steps(bands.steps, first, [&](int step, common::Tile* slots, ptx::Mbarrier& full) {
      ptx::Coordinates corner = corner_of<false>(call.a, bands, 0, step);
      for (int slot = first; slot < kSlots; ++slot) {
        corner.at[1] = bands.first_row(slot);
        ptx::load_box(&slots[slot], a, corner, full);
      }
    });
  };
  const auto product = [&](const auto& tile) {
    load_steps(tile.steps, 0, [&](int step, common::Tile* slots, ptx::Mbarrier& full) {
      ptx::Coordinates left = corner_of<false>(second.a, tile, tile.row, step);
      ptx::Coordinates right = corner_of<true>(second.b, tile, tile.column, step);
      for (int slot = 0; slot < 4; ++slot, right.at[0] += kBand)
        ptx::load_box(&slots[slot], b, right, full);
      for (int slot = 4; slot < kSlots; ++slot, left.at[1] += kBand)
        ptx::load_box(&slots[slot], a, left, full);
    });
  };
  start_loading(a, b);
  each_tile(call, second, triangle, product);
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

// Calls multiply(descriptor of the stage's first slot, j) for each 16 terms of so many steps.
template <class Config, class Multiply>
DEVICE void take_steps(Shared<Config>& shared, int steps, u32& count, Multiply multiply) {
  // NVRTC 12.6 to 13.2 spill registers if they unroll this loop.
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++count) {
    const u64 slots = shared.stages[count % Config::kStages]->descriptor();
    shared.full.wait(count);
    ptx::wgmma_fence();
#pragma unroll
    for (int j = 0; j < 4; ++j) multiply(slots, j);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    ptx::arrive(shared.empty[count - 1], step > 0 && lane() == 0);
  }
  ptx::wgmma_wait<0>();
  ptx::arrive(shared.empty[count - 1], steps > 0 && lane() == 0);
}

constexpr int kSlotStep = common::Tile::column_step(4);

template <bool kOpposite, class Config>
DEVICE void consume_bands(const Bands<Config>& bands, Shared<Config>& shared, int warp,
                          u32& count) {
  const int group = warp / 4;
  ptx::Accumulator near[16] = {}, opposite[4] = {};
  ptx::pin(near);
  if constexpr (kOpposite) ptx::pin(opposite);
  take_steps(shared, bands.steps, count, [&](u64 slots, int j) {
    const u64 first = slots + group * kSlotStep;
    const auto at = [&](int slot) { return first + common::Tile::column_step(4 * slot + j); };
    ptx::wgmma_nt<BFloat16, true>(near, at(4), at(1));
    if constexpr (kOpposite) ptx::wgmma_nt<BFloat16, true>(opposite, at(4), at(0));
  });
  ptx::pin(near);
  if constexpr (kOpposite) ptx::pin(opposite);
  store(bands, near, bands.row + 16 * warp, group + 1);
  if constexpr (kOpposite) store(bands, opposite, bands.row + 16 * warp, group);
}

// The rows of the second product's c must consist of complete, aligned pairs too.
template <class Config>
DEVICE void consume_product(const Tile<Second<Config>, 64>& tile, Shared<Config>& shared, int warp,
                            u32& count) {
  ptx::Accumulator sums[16] = {};
  ptx::pin(sums);
  take_steps(shared, tile.steps, count, [&](u64 slots, int j) {
    const u64 band = slots + (4 + warp / 4) * kSlotStep;
    ptx::wgmma_nt<BFloat16, true, false, true>(sums, band + common::Tile::column_step(j),
                                               slots + common::Tile::row_step(j));
  });
  ptx::pin(sums);
  const auto c = tile.call.c[tile.split][tile.outer][tile.inner];
#pragma unroll
  for (int e = 0; e < 4; e += 2) {
    const int row = tile.row + 16 * warp + common::fragment_row(e);
    const int left = tile.column + common::fragment_column(0);
    const int columns = row < tile.call.rows ? tile.call.columns - left : 0;
    auto* const pairs = (common::Vector<float, 2>*)(c[row].data + left);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float* pair = &sums[i / 2].value[i % 2 * 4 + e];
      if (8 * i < columns) pairs[4 * i] = {pair[0], pair[1]};
    }
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call, const ptx::TensorMap& a,
                const Call<Second<Config>>& second, const ptx::TensorMap& b) {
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
    if (threadIdx.x == 32 * kConsumerWarps) produce(call, second, shared, a, b);
    return;
  }
  ptx::grow_registers<224>();
  ptx::wait_for_previous_kernel();
  u32 count = 0;
  const auto triangle = [&](const Bands<Config>& bands) {
    if (warp / 4 == bands.group_with_opposite()) {
      consume_bands<true>(bands, shared, warp, count);
    } else {
      consume_bands<false>(bands, shared, warp, count);
    }
  };
  each_tile(call, second, triangle,
            [&](const auto& tile) { consume_product(tile, shared, warp, count); });
}

}  // namespace matmul::gram
