// The product of product.cuh on mma.sync (8.0), for operands of one 16-bit type or int8. Hopper
// comes here for operands that TMA cannot load.
//
// A block owns a tile of c, and its eight warps 4 x 2 parts of that. A step is 64 bytes of each
// row; loader.cuh has the loop. Sums are float32 or int32.
#pragma once

#include "matmul/loader.cuh"
#include "matmul/product.cuh"
#include "matmul/unload.cuh"
#include "ptx/matrix.cuh"
#include "ptx/mma.cuh"
#include "ptx/overlap.cuh"

namespace matmul::tiled_mma {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kPieces = 4;

template <class Config>
union Shared {
  using Piece = common::Packed<typename Config::Left, 16 / sizeof(typename Config::Left)>;
  // The spare piece puts the eight rows of a matrix in different banks.
  struct {
    Piece a[Config::kRows][kPieces + 1], b[Config::kColumns][kPieces + 1];
  } buffers[2];
  Unloader<ptx::SumOf<typename Config::Left>> unloaders[kWarps];
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Element = typename Config::Left;
  constexpr int kPieceTerms = 16 / sizeof(Element);
  constexpr int kDown = Config::kRows / 4 / 16, kAcross = Config::kColumns / 2 / 16;
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const Tile<Config, kPieces * kPieceTerms> tile(call, blockIdx.x);
  const int warp = common::warp(), row = warp / 2 * 16 * kDown, column = warp % 2 * 16 * kAcross;
  Loader<Element, Config::kLeftAccess, Config::kRows, kPieces, kPieceTerms, kThreads> left;
  Loader<Element, Config::kRightAccess, Config::kColumns, kPieces, kPieceTerms, kThreads> right;
  ptx::Sums<ptx::SumOf<Element>> sums[kDown][kAcross] = {};

  const auto stage = [&](int buffer) {
    left.deliver([&](int r, int p, const auto& piece) { shared.buffers[buffer].a[r][p] = piece; });
    right.deliver([&](int r, int p, const auto& piece) { shared.buffers[buffer].b[r][p] = piece; });
  };
  const auto multiply = [&](int buffer) {
    const auto& staged = shared.buffers[buffer];
#pragma unroll
    for (int p = 0; p < kPieces; p += 2) {
      ptx::Operand a[kDown];
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        a[i] = ptx::load_matrices(&staged.a[row + 16 * i + lane() % 16][p + lane() / 16]);
      }
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const ptx::Operand b = ptx::load_matrices(
            &staged.b[column + 16 * j + lane() / 16 * 8 + lane() % 8][p + lane() / 8 % 2]);
#pragma unroll
        for (int i = 0; i < kDown; ++i) sums[i][j] = ptx::mma<Element>(a[i], b, sums[i][j]);
      }
    }
  };
  ptx::wait_for_previous_kernel();
  run_steps(tile, left, right, stage, multiply);
  ptx::allow_next_kernel();

  const auto write = tile.writer();
#pragma unroll
  for (int i = 0; i < kDown; ++i)
    shared.unloaders[warp].unload(sums[i], row + 16 * i, column, write);
}

}  // namespace matmul::tiled_mma
