// The product of product.cuh where the sum is short, c is wide, and a fused epilogue (fused.cuh)
// reads c or its twin (9.0). The time then goes to moving those two, so TMA moves them.
//
// All arrays are bfloat16. There is one addend of up to 256 terms, and a is dense along them. The
// terms and the columns are multiples of eight.
//
// A block keeps a tile's 128 rows of a in registers, and a step is 64 of its columns. The roles are
// those of tiled_wgmma.cuh, but the producer loads only b. Each consumer warp has a ring of its own
// for its 16 rows of c and of the twin, which it loads, changes in place and stores.
#pragma once

#include "common/ring.cuh"
#include "common/tile.cuh"
#include "matmul/product.cuh"
#include "matmul/tensor_map.cuh"
#include "ptx/barrier.cuh"
#include "ptx/registers.cuh"

namespace matmul::streamed_wgmma {

using common::Accumulator;
using common::Operand;

constexpr int kConsumerWarps = 8, kThreads = 32 * kConsumerWarps + 128;
constexpr int kMostTerms = 256, kStages = 3, kSlots = 4;

// Their boxes are 16 rows by 64 columns.
struct TensorMaps {
  ptx::TensorMap c, twin;
};

// Such a box, with the swizzle of common::Tile.
struct alignas(1024) Strip {
  using Quad = common::Packed<BFloat16, 4>;
  Quad stored[16][16];

  DEVICE Quad& at(int row, int column) { return stored[row][column / 4 ^ row % 8 * 2]; }
};

struct Shared {
  common::Tile b[kStages][kMostTerms / 64];
  struct Slot {
    Strip c, twin;
  } slots[kConsumerWarps][kSlots];
  common::Handover<kStages, kConsumerWarps> ring;
  common::BarrierRing<kSlots> slot_full[kConsumerWarps];
};

template <class Config>
struct WideTile : Tile<Config, kMostTerms> {
  using Tile<Config, kMostTerms>::Tile;

  DEVICE int column_steps() const {
    return ceil_div(min(this->call.columns - this->column, +Config::kColumns), 64);
  }
};

template <class Config>
DEVICE void produce(const Call<Config>& call, Shared& shared, const ptx::TensorMap& b) {
  constexpr bool kByRows = Config::kRightByRows;
  start_loading(b, b);
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const WideTile<Config> tile(call, index);
    ptx::Coordinates first = corner_of<kByRows>(call.b, tile, tile.column, 0);
    for (int step = 0; step < tile.column_steps(); ++step, ++count, first.at[!kByRows] += 64) {
      ptx::Mbarrier& full = shared.ring.start_filling(count, sizeof(shared.b[0]));
      ptx::Coordinates corner = first;
      for (auto& part : shared.b[count % kStages])
        ptx::load_box(&part, b, corner, full), corner.at[kByRows] += 64;
    }
  }
}

// Two neighbouring lanes trade halves of a block, so that each has a quad in both of its rows.
DEVICE int quad_column() { return lane() % 2 * 8 + lane() % 4 / 2 * 4; }

DEVICE common::Quad trade_for_quad(const Accumulator& block, int row_slot) {
  const bool odd = lane() % 2;
  common::Quad quad;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float left = block.value[2 * row_slot + i], right = block.value[4 + 2 * row_slot + i];
    const float other = __shfl_xor_sync(common::kAllLanes, odd ? left : right, 1);
    quad.at[i] = odd ? other : left, quad.at[2 + i] = odd ? right : other;
  }
  return quad;
}

// One warp's share of a tile.
template <class Config>
class Rows {
  using Epilogue = typename Config::Epilogue;
  static constexpr Arrays kReads = Epilogue::kReads, kWrites = Epilogue::kWrites;

  static_assert(kReads != kNeither);

  const WideTile<Config>& tile;
  const TensorMaps& maps;
  Shared& shared;
  const int warp, top = tile.row + 16 * warp, steps = tile.column_steps();
  const decltype(Epilogue{}.start(0, 0)) function =
      tile.call.epilogue.start(tile.outer, tile.inner);

 public:
  DEVICE Rows(const WideTile<Config>& tile, const TensorMaps& maps, Shared& shared, int warp)
      : tile(tile), maps(maps), shared(shared), warp(warp) {}

  // `count` is the number of steps that the block has taken so far.
  DEVICE void run(u32& count) const {
    for (int step = 0; step < kSlots - 1; ++step) start_reading(step, count + step);
    Operand a[kMostTerms / 16];
    load_a(a);
    const auto row = [&](int e) {
      return function.row(min(top + common::fragment_row(e), tile.call.rows - 1));
    };
    const decltype(row(0)) rows[2] = {row(0), row(2)};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++count) {
      const auto column = [&](int j) {
        return function.column(min(left(step) + 16 * j + quad_column(), tile.call.columns - 4));
      };
      const decltype(column(0)) columns[4] = {column(0), column(1), column(2), column(3)};
      Accumulator sums[4];
      shared.ring.full.wait(count);
      if constexpr (Config::kRightByRows) {
        common::continue_product_nn<BFloat16, false>(sums, a, shared.b[count % kStages]);
      } else {
        common::continue_product_nt<BFloat16, false>(sums, a, shared.b[count % kStages]);
      }
      start_reading(step + kSlots - 1, count + kSlots - 1);
      shared.slot_full[warp].wait(count);
      common::finish<0>(sums);
      shared.ring.release(count);

      Shared::Slot& slot = shared.slots[warp][count % kSlots];
      apply(sums, rows, columns, slot);
      ptx::fence_async_proxy();
      __syncwarp();
      if (lane() == 0) {
        if (kWrites & kC) ptx::store_box(maps.c, corner(step), &slot.c);
        if (kWrites & kTwin) ptx::store_box(maps.twin, corner(step), &slot.twin);
      }
    }
  }

 private:
  DEVICE int left(int step) const { return tile.column + 64 * step; }

  DEVICE ptx::Coordinates corner(int step) const {
    return {{left(step), top, 0, tile.inner, tile.outer}};
  }

  // Waits until the earlier stores have left their slots, and loads this step's, if it exists.
  DEVICE void start_reading(int step, u32 item) const {
    if (lane() == 0) {
      ptx::wait_stores_read();
      if (step < steps) {
        Shared::Slot& slot = shared.slots[warp][item % kSlots];
        ptx::Mbarrier& full = shared.slot_full[warp][item];
        ptx::arrive_expecting(full, (kReads == kBoth ? 2 : 1) * sizeof(Strip));
        if (kReads & kC) ptx::load_box(&slot.c, maps.c, corner(step), full);
        if (kReads & kTwin) ptx::load_box(&slot.twin, maps.twin, corner(step), full);
      }
    }
    __syncwarp();
  }

  DEVICE void load_a(Operand (&a)[kMostTerms / 16]) const {
    const auto matrix = tile.call.a[tile.outer][tile.inner][0];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(top + common::fragment_row(2 * half), tile.call.rows - 1);
      const u32* pairs = (const u32*)matrix[row].data + lane() % 4;
#pragma unroll
      for (int i = 0; i < kMostTerms / 8; ++i)
        a[i / 2].pair[i % 2 * 2 + half] = ptx::load_bits_if(8 * i < tile.call.terms, pairs[4 * i]);
    }
    ptx::pin(a);
  }

  template <class Row, class Column>
  DEVICE void apply(const Accumulator (&sums)[4], const Row (&rows)[2], const Column (&columns)[4],
                    Shared::Slot& slot) const {
    const auto quad = [&](Strip& strip, int n) -> Strip::Quad& {
      return strip.at(common::fragment_row(n % 2 * 2), n / 2 * 16 + quad_column());
    };
    Strip::Quad c[8] = {}, twin[8] = {};
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (kReads & kC) c[n] = quad(slot.c, n);
      if (kReads & kTwin) twin[n] = quad(slot.twin, n);
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      Quads<BFloat16> x = {trade_for_quad(sums[n / 2], n % 2),
                           {c[n][0], c[n][1], c[n][2], c[n][3]},
                           {twin[n][0], twin[n][1], twin[n][2], twin[n][3]}};
      function(rows[n % 2], columns[n / 2], x);
      c[n] = Strip::Quad::of([&](int i) { return x.c.at[i]; });
      twin[n] = Strip::Quad::of([&](int i) { return x.twin.at[i]; });
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (kWrites & kC) quad(slot.c, n) = c[n];
      if (kWrites & kTwin) quad(slot.twin, n) = twin[n];
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call, const ptx::TensorMap& b, const TensorMaps& maps) {
  static_assert(Config::kRows == 16 * kConsumerWarps);
  auto& shared = ptx::shared_memory<Shared>();
  if (threadIdx.x == 0) shared.ring.init();
  if (threadIdx.x < kConsumerWarps * kSlots)
    ptx::mbarrier_init(shared.slot_full[threadIdx.x / kSlots][threadIdx.x], 1);
  ptx::fence_async_proxy();
  __syncthreads();
  if (const int warp = common::warp(); warp < kConsumerWarps) {
    ptx::grow_registers<232>();
    ptx::wait_for_previous_kernel();
    u32 count = 0;
    for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
      const WideTile<Config> tile(call, index);
      Rows<Config>(tile, maps, shared, warp).run(count);
    }
    if (lane() == 0) ptx::wait_stores_read();
  } else {
    ptx::shrink_registers<40>();
    if (threadIdx.x == 32 * kConsumerWarps) produce(call, shared, b);
  }
}

}  // namespace matmul::streamed_wgmma
