// The product of product.cuh without tensor cores: float32 multiply-adds, or dp4a if both operands
// are int8. Either way a step is 16 words of each row, where a word is one float or four int8, and
// one instruction takes a word of each operand.
//
// A block owns a tile of c. Each of its 16 x 16 threads holds 4 x 4 sums of every 64 x 64 square of
// the tile. The operands lie in shared memory as [word][row], so a thread reads four rows with one
// load. The main loop and its barrier are in loader.cuh. Sums are float32 or int32.
#pragma once

#include "matmul/loader.cuh"
#include "matmul/product.cuh"
#include "matmul/rows.cuh"
#include "ptx/math.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared.cuh"

namespace matmul::tiled_fma {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kWords = 16;

template <class Config>
struct Shared {
  static constexpr bool kInteger =
      kSame<typename Config::Left, i8> && kSame<typename Config::Right, i8>;
  using Word = Choose<kInteger, int, float>;
  // Four words of padding spread the transposing stores over the banks.
  alignas(16) Word a[2][kWords][Config::kRows + 4];
  alignas(16) Word b[2][kWords][Config::kColumns + 4];
};

DEVICE float multiply_add(float a, float b, float sum) { return fmaf(a, b, sum); }
DEVICE int multiply_add(int a, int b, int sum) { return ptx::dp4a(a, b, sum); }

template <class Word, int kPitch, class Loader>
DEVICE void stage_words(Word (&words)[kWords][kPitch], const Loader& loader) {
  loader.deliver([&](int row, int v, const auto& vector) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kSame<Word, int>) {
        words[4 * v + i][row] = vector.word[i];
      } else {
        words[4 * v + i][row] = vector[i];
      }
    }
  });
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Word = typename Shared<Config>::Word;
  using Quad = common::Vector<Word, 4>;
  constexpr int kWordTerms = Shared<Config>::kInteger ? 4 : 1;
  constexpr int kDown = Config::kRows / 64, kAcross = Config::kColumns / 64;
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const Tile<Config, kWords * kWordTerms> tile(call, blockIdx.x);
  const int row = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 4;
  LeftLoader<Config, 4, 4 * kWordTerms, kThreads> left;
  Loader<typename Config::Right, Config::kRightAccess, Config::kColumns, 4, 4 * kWordTerms,
         kThreads>
      right;
  Quad sums[4 * kDown][kAcross] = {};

  const auto stage = [&](int buffer) {
    stage_words(shared.a[buffer], left);
    stage_words(shared.b[buffer], right);
  };
  const auto multiply = [&](int buffer) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      Quad a[kDown], b[kAcross];
#pragma unroll
      for (int i = 0; i < kDown; ++i) a[i] = (const Quad&)shared.a[buffer][w][64 * i + row];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) b[j] = (const Quad&)shared.b[buffer][w][64 * j + column];
#pragma unroll
      for (int i = 0; i < 4 * kDown; ++i) {
#pragma unroll
        for (int j = 0; j < 4 * kAcross; ++j) {
          Word& sum = sums[i][j / 4].at[j % 4];
          sum = multiply_add(a[i / 4].at[i % 4], b[j / 4].at[j % 4], sum);
        }
      }
    }
  };
  RowWork<kWarps, false>::before_tiles(call.epilogue, threadIdx.x / 32);
  ptx::wait_for_previous_kernel();
  run_steps(tile, left, right, stage, multiply);
  ptx::allow_next_kernel();

  const auto writer = tile.writer();
#pragma unroll
  for (int i = 0; i < 4 * kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j)
      writer.write(i / 4 * 64 + row + i % 4, 64 * j + column, sums[i][j]);
  }
  RowWork<kWarps, false>::after_storing(tile, threadIdx.x / 32);
}

}  // namespace matmul::tiled_fma
