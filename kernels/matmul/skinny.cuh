// c = a b^T for at most 16 rows of a, as in decoding, where the time goes into reading b.
//
// A block owns kColumns rows of b, and its warps take turns along the terms. In each group of eight
// rows, lane l reads 16-byte vectors of row l / 4 straight into tensor-core operands. That permutes
// the terms, which is harmless because a's are permuted in the same way. After one block barrier at
// the end, the warps' partial sums are added in a fixed order. Sums are float32.
//
// With PDL a block starts while the previous kernel still runs, and prefetches b into L2 until that
// kernel ends. The blocks are sized to fill an SM's registers, so those of the next product start
// just as these exit, and their prefetch covers the gap. An earlier start would only compete for
// bandwidth.
#pragma once

#include "common/fragment.cuh"
#include "matmul/loader.cuh"
#include "matmul/product.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared.cuh"

namespace matmul::skinny {

constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;
constexpr int kPrefetchBytes = 2048;  // of each row

template <class Config>
using Vector = common::Packed<typename Config::Left, 8>;

// The number of vectors per row that a lane has in flight. With loads of single elements, or with
// multiply-adds (before 8.0), there are registers for only one.
template <class Config>
constexpr int kDepth =
    DRAGONRT_ARCH >= 80 && Config::kLeftAccess == kVectors && Config::kRightAccess == kVectors ? 4
                                                                                               : 1;

template <class Config>
struct Shared {
  alignas(16) float parts[kWarps][Config::kRows][Config::kColumns];
};

// A warp's partial sums, on tensor cores or with multiply-adds. `add` takes one vector from each of
// the lane's rows of b, and the same terms from its rows of a.
#if DRAGONRT_ARCH >= 80
template <class Config>
struct WarpSums {
  static constexpr int kLaneRows = Config::kRows / 8;
  ptx::Accumulator blocks[Config::kColumns / 16] = {};

  DEVICE static int row(int i) { return 8 * i + lane() / 4; }

  DEVICE void add(const Vector<Config> (&a)[kLaneRows], const Vector<Config>* b) {
    // mma needs 16 rows. With only eight, they are passed twice and the second sums are dropped.
    const Vector<Config>& lower = a[kLaneRows - 1];
#pragma unroll
    for (int w = 0; w < 4; w += 2) {
      const ptx::Operand left = {a[0].word[w], lower.word[w], a[0].word[w + 1], lower.word[w + 1]};
#pragma unroll
      for (int j = 0; j < Config::kColumns / 16; ++j) {
        const u32 *first = b[2 * j].word + w, *second = b[2 * j + 1].word + w;
        blocks[j] = ptx::mma<typename Config::Left>(
            left, {first[0], first[1], second[0], second[1]}, blocks[j]);
      }
    }
  }

  DEVICE void store(float (&part)[Config::kRows][Config::kColumns]) const {
#pragma unroll
    for (int i = 0; i < Config::kColumns / 2; ++i) {
      const int j = i / 8, e = i % 8;
      if (common::row_slot(e) < kLaneRows) {
        part[common::fragment_row(e)][16 * j + common::fragment_column(e)] = blocks[j].value[e];
      }
    }
  }
};
#else
template <class Config>
struct WarpSums {
  static constexpr int kLaneRows = Config::kRows;
  float sums[kLaneRows][Config::kColumns / 8] = {};

  DEVICE static int row(int i) { return i; }

  DEVICE void add(const Vector<Config> (&a)[kLaneRows], const Vector<Config>* b) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
      for (int n = 0; n < Config::kColumns; ++n) {
        sums[i][n / 8] = fmaf(a[i][n % 8], b[n / 8][n % 8], sums[i][n / 8]);
      }
    }
  }

  DEVICE void store(float (&part)[Config::kRows][Config::kColumns]) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
      for (int j = 0; j < Config::kColumns / 8; ++j) {
        const float sum = common::sum_lanes<4>(sums[i][j]);
        if (lane() % 4 == 0) part[i][8 * j + lane() / 4] = sum;
      }
    }
  }
};
#endif

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Sums = WarpSums<Config>;
  constexpr int kWarpTerms = 4 * 8 * kDepth<Config>, kLaneColumns = Config::kColumns / 8;
  const int warp = common::warp(), first_column = blockIdx.x * Config::kColumns;
  const auto a = call.a[0][0][0];
  const auto b = call.b[0][0][0].from(first_column);
  const int columns = call.columns - first_column;

  if (Config::kRightAccess == kVectors && int(threadIdx.x) < min(columns, +Config::kColumns)) {
    ptx::prefetch_to_l2(b[threadIdx.x].data, 2 * min(call.terms, kPrefetchBytes / 2));
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  Sums sums;
  for (int start = warp * kWarpTerms; start < call.terms; start += kWarps * kWarpTerms) {
    const auto term = [&](int d) { return start + 8 * (4 * d + lane() % 4); };
    Vector<Config> weights[kDepth<Config>][kLaneColumns];
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) {
      const auto row = b[min(8 * j + lane() / 4, columns - 1)];
#pragma unroll
      for (int d = 0; d < kDepth<Config>; ++d) {
        weights[d][j] = Vector<Config>::template load<Config::kRightAccess == kVectors>(
            row, term(d), call.terms);
      }
    }
#pragma unroll
    for (int d = 0; d < kDepth<Config>; ++d) {
      Vector<Config> inputs[Sums::kLaneRows];
#pragma unroll
      for (int i = 0; i < Sums::kLaneRows; ++i) {
        inputs[i] = Vector<Config>::template load<Config::kLeftAccess == kVectors>(
            a[min(Sums::row(i), call.rows - 1)], term(d), call.terms);
      }
      sums.add(inputs, weights[d]);
    }
  }

  auto& parts = ptx::shared_memory<Shared<Config>>().parts;
  sums.store(parts[warp]);
  __syncthreads();
  const int row = 4 * threadIdx.x / Config::kColumns, column = 4 * threadIdx.x % Config::kColumns;
  if (row >= call.rows || column >= columns) return;
  common::Quad total = {};
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
    const auto part = reinterpret_cast<const common::Quad&>(parts[w][row][column]);
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
  }
  call.epilogue.start(0)(call.c[0][0][0][row], first_column + column, call.columns, total);
}

}  // namespace matmul::skinny
