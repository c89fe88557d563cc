// The product of product.cuh for floats times int8 codes, on wgmma and TMA (9.0). Either operand
// may be dense along its rows or along its terms.
//
// Codes are exact in bfloat16, and each float is split into kLimbs bfloat16 limbs
// (common/exact.cuh), so a step of 64 terms is kLimbs bfloat16 products. Two limbs keep 16 bits of
// a float, and three keep all 24. Sums are float32. Blocks are persistent and take tiles of c in
// turn.
//
//     consumers   a warpgroup for each 64 rows   split their floats in registers, multiply, store
//     converter   one warpgroup                  converts the codes to bfloat16
//     producer    a thread of a last warpgroup   loads both operands as they are
//     scaler      the next warp, if needed       loads the terms' scales, which have any strides
//
//     barrier       arrivals                           waited on by
//     raw_full      the producer, TMA, scaler lanes    the converter and the consumers
//     raw_empty     each converter and consumer warp   the producer and the scaler
//     codes_full    each converter thread              the consumers
//     codes_empty   each consumer warp                 the converter
//
// Two consumer warpgroups drift out of step, so that one splits while the other's products run.
#pragma once

#include "common/exact.cuh"
#include "common/ring.cuh"
#include "common/tile.cuh"
#include "matmul/product.cuh"
#include "matmul/tensor_map.cuh"
#include "ptx/pdl.cuh"
#include "ptx/registers.cuh"

namespace matmul::mixed_wgmma {

constexpr int kTerms = 64;
constexpr int kCodeStages = 2;  // buffers of converted codes

template <class Config>
constexpr int kConsumerWarps = Config::kRows / 16;
template <class Config>
constexpr int kThreads = 32 * kConsumerWarps<Config> + 2 * 128;

template <class Config>
constexpr bool kScaled = kScalesTerms<typename Config::Epilogue>;

// 64 lines of 128 bytes, swizzled like a common::Tile. A line runs along the operand's dense axis.
template <class Element>
struct alignas(1024) FloatTile {
  static constexpr int kItems = 128 / sizeof(Element);
  Element stored[64][kItems];

  DEVICE const Element& at(int line, int i) const {
    return stored[line][i ^ line % 8 * (kItems / 8)];
  }
};

// 64 rows of one step.
template <class Config>
using Floats = FloatTile<typename Config::Left>[sizeof(typename Config::Left) / 2];

using RawCodes = common::Tile::Vector[64 * 4];  // 64 lines of 64 codes

template <class Config>
struct Shared {
  static constexpr int kCodeTiles = Config::kColumns / 64;
  struct Raw {
    Floats<Config> floats[Config::kRows / 64];
    RawCodes codes[kCodeTiles];
  } raw[Config::kStages];
  common::Tile codes[kCodeStages][kCodeTiles];
  common::BarrierRing<Config::kStages> raw_full, raw_empty;
  common::BarrierRing<kCodeStages> codes_full, codes_empty;
  alignas(8) float scales[Config::kStages][kScaled<Config> ? kTerms : 1];
};

// Calls step(tile, step within the tile, steps so far) for every step of the block's tiles.
template <class Config, class Step>
DEVICE void each_step(const Call<Config>& call, Step step) {
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Tile<Config, kTerms> tile(call, index);
    for (int s = 0; s < tile.steps; ++s) step(tile, s, count++);
  }
}

template <class Tile, int kTiles>
DEVICE void load_floats(Tile (&floats)[kTiles], const ptx::TensorMap& a, ptx::Coordinates corner,
                        ptx::Mbarrier& full) {
#pragma unroll
  for (int i = 0; i < kTiles; ++i, corner.at[0] += Tile::kItems) {
    ptx::load_box(&floats[i], a, corner, full);
  }
}

template <class Config, int kTiles>
DEVICE void load_codes(RawCodes (&codes)[kTiles], const ptx::TensorMap& b, ptx::Coordinates corner,
                       ptx::Mbarrier& full) {
#pragma unroll
  for (int j = 0; j < kTiles; ++j, corner.at[Config::kRightByRows ? 0 : 1] += 64) {
    ptx::load_box(codes[j], b, corner, full);
  }
}

template <class Config>
DEVICE void produce(const Call<Config>& call, Shared<Config>& shared, const ptx::TensorMap& a,
                    const ptx::TensorMap& b) {
  each_step(call, [&](const auto& tile, int step, u32 count) {
    auto& raw = shared.raw[count % Config::kStages];
    ptx::Coordinates left = corner_of<Config::kLeftByRows>(call.a, tile, tile.row, step);
    const ptx::Coordinates right = corner_of<Config::kRightByRows>(call.b, tile, tile.column, step);
    if (count == 0) start_loading(a, b);
    shared.raw_empty.wait_for_predecessor(count);
    ptx::arrive_expecting(shared.raw_full[count], sizeof(raw));
#pragma unroll
    for (int i = 0; i < Config::kRows / 64; ++i, left.at[Config::kLeftByRows ? 0 : 1] += 64) {
      load_floats(raw.floats[i], a, left, shared.raw_full[count]);
    }
    load_codes<Config>(raw.codes, b, right, shared.raw_full[count]);
  });
}

template <class Config>
DEVICE void load_scales(const Call<Config>& call, Shared<Config>& shared) {
  ptx::wait_for_previous_kernel();
  each_step(call, [&](const auto& tile, int step, u32 count) {
    const auto scales = call.epilogue.term_scales[tile.addend(step)];
    const float low = scales.load_padded(tile.term(step) + lane(), call.terms);
    const float high = scales.load_padded(tile.term(step) + 32 + lane(), call.terms);
    shared.raw_empty.wait_for_predecessor(count);
    shared.scales[count % Config::kStages][lane()] = low;
    shared.scales[count % Config::kStages][32 + lane()] = high;
    ptx::arrive(shared.raw_full[count]);
  });
}

// Converts raw codes to bfloat16 tiles. They need no transposing, since wgmma takes a 16-bit
// operand in either orientation. But each 16 columns of c are put in the order 0, 1, 4, 5, 8, 9,
// 12, 13, 2, 3, ..., so that a lane's sums are four neighbouring columns. wait_for_tiles() runs
// between the loads from `raw` and the stores to `tiles`.
template <class Config, int kTiles, class Wait>
DEVICE void convert_codes(const RawCodes (&raw)[kTiles], common::Tile (&tiles)[kTiles],
                          Wait wait_for_tiles) {
  constexpr int kThreadVectors = 2 * kTiles;
  const int thread = threadIdx.x % 128, n = thread / 4;
  const int line = Config::kRightByRows ? n : n / 16 * 16 + n / 2 % 2 * 8 + n % 16 / 4 * 2 + n % 2;
  common::Tile::Vector codes[kThreadVectors];
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) codes[i] = raw[i / 2][i % 2 * 128 + thread];
  wait_for_tiles();
#pragma unroll
  for (int i = 0; i < 2 * kThreadVectors; ++i) {
    const int source = i / 2, half = i % 2;
    common::Tile::Vector pairs;
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      const int pair = Config::kRightByRows ? 2 * p + half : 4 * half + p;
      pairs.at[p] = common::codes_to_pair(codes[source].at[pair / 2], pair % 2);
    }
    tiles[source / 2].vector(source % 2 * 32 + line, thread % 4 * 2 + half) = pairs;
  }
  ptx::fence_async_proxy();
}

template <class Config>
DEVICE void convert(const Call<Config>& call, Shared<Config>& shared) {
  each_step(call, [&](const auto&, int, u32 count) {
    shared.raw_full.wait(count);
    convert_codes<Config>(shared.raw[count % Config::kStages].codes,
                          shared.codes[count % kCodeStages],
                          [&] { shared.codes_empty.wait_for_predecessor(count); });
    ptx::arrive(shared.codes_full[count]);
    __syncwarp();
    ptx::arrive(shared.raw_empty[count], lane() == 0);
  });
}

// Returns which of the warp's 16 rows is held in row r of its fragments. The order 0, 2, 4, 6, 1,
// 3, ... keeps the 8-byte loads of half a warp in different banks.
DEVICE int shuffled_row(int r) { return r / 8 * 8 + r % 4 * 2 + r / 4 % 2; }

// `scales` are those of the step's terms, and are read only if the product has any.
template <class Config>
DEVICE void load_limbs(ptx::Operand (&limbs)[4 * Config::kLimbs], const Floats<Config>& floats,
                       const float* scales, int warp) {
  using Element = typename Config::Left;
  constexpr int kItems = FloatTile<Element>::kItems, kBlocks = kItems / 16;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int j = i / 4, pair = i % 4;
    const int row = warp % 4 * 16 + shuffled_row(common::fragment_row(2 * pair));
    const int column = common::fragment_column(2 * pair);
    common::Vector<Element, 2> raw;
    if constexpr (Config::kLeftByRows) {
      const auto& tile = floats[warp % 4 / kBlocks];
      raw = {tile.at(16 * j + column, row % kItems), tile.at(16 * j + column + 1, row % kItems)};
    } else {
      raw = (const decltype(raw)&)floats[j / kBlocks].at(row, j % kBlocks * 16 + column);
    }
    common::Vector<float, 2> x = {common::widen(raw.at[0]), common::widen(raw.at[1])};
    if constexpr (kScaled<Config>) {
      const auto scale = (const common::Vector<float, 2>&)scales[16 * j + column];
      x = {ptx::multiply(x.at[0], scale.at[0]), ptx::multiply(x.at[1], scale.at[1])};
    }
#pragma unroll
    for (int p = 0; p < Config::kLimbs; ++p) {
      limbs[j * Config::kLimbs + p].pair[pair] = common::peel_pair(x.at[0], x.at[1]);
    }
  }
}

// Stores straight from registers, because the main loop leaves no shared-memory bandwidth for the
// exchange of unload.cuh.
template <bool kVectorized, int kBlocks, class Writer>
DEVICE void store_part(const ptx::Accumulator (&sums)[kBlocks], int row, int column,
                       const Writer& writer) {
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const int j = i % kBlocks, e = i / kBlocks * 2;
    const float* x = sums[j].value + e;
    writer.template write<kVectorized>(row + shuffled_row(common::fragment_row(e)),
                                       column + 16 * j + lane() % 4 * 4,
                                       common::Quad{x[0], x[1], x[4], x[5]});
  }
}

template <int kParts, int kBlocks, class Writer>
DEVICE void store(const ptx::Accumulator (&sums)[kParts][kBlocks], int warp, const Writer& writer) {
#pragma unroll
  for (int n = 0; n < kParts; ++n) {
    if (writer.vectorized) {
      store_part<true>(sums[n], 16 * warp, 16 * kBlocks * n, writer);
    } else {
      store_part<false>(sums[n], 16 * warp, 16 * kBlocks * n, writer);
    }
  }
}

// Runs the products of one step. Arrives at `floats_empty` to release the buffer that the limbs
// were made from.
template <class Config, int kParts, int kBlocks>
DEVICE void add_step(ptx::Accumulator (&sums)[kParts][kBlocks],
                     const ptx::Operand (&limbs)[4 * Config::kLimbs], const common::Tile* tiles,
                     ptx::Mbarrier& floats_empty) {
  const u64 codes = tiles->descriptor();
#pragma unroll
  for (auto& part : sums) ptx::pin(part);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4 * Config::kLimbs; ++i) {
    const int along = common::Tile::term_step(Config::kRightByRows, i / Config::kLimbs);
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
      const int across = common::Tile::column_step(n * kBlocks);
      ptx::wgmma<BFloat16, true, Config::kRightByRows>(sums[n], limbs[i], codes + along + across);
    }
  }
  ptx::wgmma_commit();
  // An arrival can overtake pending loads. Once wgmma has taken the limbs, the floats are known to
  // have been read.
  ptx::arrive(floats_empty, lane() == 0);
  ptx::wgmma_wait<0>();
#pragma unroll
  for (auto& part : sums) ptx::pin(part);
}

template <class Config>
DEVICE void consume(const Call<Config>& call, Shared<Config>& shared, int warp) {
  // A wide tile is multiplied in parts, because the operands of one wgmma must fit in the 128
  // registers that a thread of the large block is launched with.
  constexpr int kPartColumns = Config::kColumns < 128 ? Config::kColumns : 128;
  constexpr int kParts = Config::kColumns / kPartColumns;
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Tile<Config, kTerms> tile(call, index);
    ptx::wait_for_previous_kernel();
    const auto writer = tile.writer(tile.start_epilogue());
    ptx::Accumulator sums[kParts][kPartColumns / 16] = {};
    for (int step = 0; step < tile.steps; ++step, ++count) {
      ptx::Operand limbs[4 * Config::kLimbs];
      shared.raw_full.wait(count);
      load_limbs<Config>(limbs, shared.raw[count % Config::kStages].floats[warp / 4],
                         shared.scales[count % Config::kStages], warp);
      ptx::pin(limbs);
      shared.codes_full.wait(count);
      add_step<Config>(sums, limbs, shared.codes[count % kCodeStages], shared.raw_empty[count]);
      ptx::arrive(shared.codes_empty[count], lane() == 0);
    }
    store(sums, warp, writer);
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call, const ptx::TensorMap& a, const ptx::TensorMap& b) {
  constexpr int kConsumers = kConsumerWarps<Config>;
  // A large block takes all of an SM's registers. A small one takes half, so that the next kernel
  // can start beside it.
  constexpr bool kLarge = Config::kRows == 128;
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const int warp = common::warp();
  if (threadIdx.x < Config::kStages) {
    ptx::mbarrier_init(shared.raw_full[threadIdx.x], kScaled<Config> ? 1 + 32 : 1);
    ptx::mbarrier_init(shared.raw_empty[threadIdx.x], kConsumers + 4);
    ptx::fence_async_proxy();
  }
  if (threadIdx.x < kCodeStages) {
    ptx::mbarrier_init(shared.codes_full[threadIdx.x], 128);
    ptx::mbarrier_init(shared.codes_empty[threadIdx.x], kConsumers);
  }
  __syncthreads();
  if (warp < kConsumers) {
    ptx::grow_registers<kLarge ? 208 : 144>();
    consume(call, shared, warp);
  } else if (warp < kConsumers + 4) {
    ptx::shrink_registers<64>();
    convert(call, shared);
  } else {
    ptx::shrink_registers<32>();
    if constexpr (kScaled<Config>) {
      if (warp == kConsumers + 5) return load_scales(call, shared);
    }
    if (threadIdx.x == kThreads<Config> - 128) produce(call, shared, a, b);
  }
}

}  // namespace matmul::mixed_wgmma
