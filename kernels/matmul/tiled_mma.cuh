// The product of product.cuh on mma.sync (8.0). On 9.0 it serves the operands that the wgmma
// kernels cannot take.
//
// A block owns a tile of c, which its eight warps divide 4 x 2. A step is 64 bytes of each row. The
// main loop and its barrier are in loader.cuh.
//
// Two operands of the same 16-bit type, or of int8, are multiplied as they are. Any other pair is
// converted to bfloat16 limbs on its way into shared memory (common/exact.cuh), and products of
// limbs that are smaller than the last limb are left out. Sums are float32 or int32.
#pragma once

#include "common/exact.cuh"
#include "matmul/loader.cuh"
#include "matmul/product.cuh"
#include "matmul/rows.cuh"
#include "matmul/unload.cuh"
#include "ptx/matrix.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"

namespace matmul::tiled_mma {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kRowVectors = 4;  // 16-byte vectors in one step of a row

template <class Config>
constexpr bool kMixed =
    !kSame<typename Config::Left, typename Config::Right> || kSame<typename Config::Left, float>;
template <class Config>
constexpr int kRightLimbs = kSame<typename Config::Right, i8> ? 1 : Config::kLimbs;

template <class Config>
union Shared {
  using Element = Choose<kMixed<Config>, BFloat16, typename Config::Left>;
  using Vector = common::Packed<Element, 16 / sizeof(Element)>;
  // One vector of padding puts the eight rows of an ldmatrix in different banks.
  struct Buffer {
    Vector a[Config::kLimbs][Config::kRows][kRowVectors + 1];
    Vector b[kRightLimbs<Config>][Config::kColumns][kRowVectors + 1];
  } buffers[2];
  Unloader<ptx::SumOf<Element>> unloaders[kWarps];
};

// Writes what the loader holds to shared memory, converting it to limbs if necessary.
template <class Vector, int kLimbs, int kRows, class Loader>
DEVICE void stage_operand(Vector (&limbs)[kLimbs][kRows][kRowVectors + 1], const Loader& loader) {
  loader.deliver([&](int r, int v, const typename Loader::Vector& loaded) {
    Vector converted[kLimbs];
    if constexpr (kSame<typename Loader::Vector, Vector>) {
      converted[0] = loaded;
    } else {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        if constexpr (kSame<typename Loader::Vector, common::Packed<i8, 8>>) {
          converted[0].word[w] = common::codes_to_pair(loaded.word[w / 2], w % 2);
        } else {
          float low = loaded[2 * w], high = loaded[2 * w + 1];
#pragma unroll
          for (Vector& limb : converted) limb.word[w] = common::peel_pair(low, high);
        }
      }
    }
#pragma unroll
    for (int limb = 0; limb < kLimbs; ++limb) limbs[limb][r][v] = converted[limb];
  });
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Element = typename Shared<Config>::Element;
  constexpr int kVectorTerms = 16 / sizeof(Element);
  constexpr int kDown = Config::kRows / 4 / 16, kAcross = Config::kColumns / 2 / 16;
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const Tile<Config, kRowVectors * kVectorTerms> tile(call, blockIdx.x);
  const int warp = common::warp(), row = warp / 2 * 16 * kDown, column = warp % 2 * 16 * kAcross;
  LeftLoader<Config, kRowVectors, kVectorTerms, kThreads> left;
  Loader<typename Config::Right, Config::kRightAccess, Config::kColumns, kRowVectors, kVectorTerms,
         kThreads>
      right;
  ptx::Sums<ptx::SumOf<Element>> sums[kDown][kAcross] = {};

  const auto stage = [&](int buffer) {
    stage_operand(shared.buffers[buffer].a, left);
    stage_operand(shared.buffers[buffer].b, right);
  };
  const auto multiply = [&](int buffer) {
    const auto& staged = shared.buffers[buffer];
#pragma unroll
    for (int pass = 0; pass < 2 * kRightLimbs<Config>; ++pass) {
      const int v = pass % 2 * 2, right_limb = pass / 2;
      ptx::Operand b[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const int n = column + 16 * j + lane() / 16 * 8 + lane() % 8;
        b[j] = ptx::load_matrices(&staged.b[right_limb][n][v + lane() / 8 % 2]);
      }
#pragma unroll
      for (int n = 0; n < (Config::kLimbs - right_limb) * kDown; ++n) {
        const int limb = n / kDown, i = n % kDown;
        const ptx::Operand a =
            ptx::load_matrices(&staged.a[limb][row + 16 * i + lane() % 16][v + lane() / 16]);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) sums[i][j] = ptx::mma<Element>(a, b[j], sums[i][j]);
      }
    }
  };
  RowWork<kWarps, false>::before_tiles(call.epilogue, warp);
  ptx::wait_for_previous_kernel();
  run_steps(tile, left, right, stage, multiply);
  ptx::allow_next_kernel();

  const auto writer = tile.writer();
#pragma unroll
  for (int i = 0; i < kDown; ++i)
    shared.unloaders[warp].unload(sums[i], row + 16 * i, column, writer);
  RowWork<kWarps, false>::after_storing(tile, warp);
}

}  // namespace matmul::tiled_mma
