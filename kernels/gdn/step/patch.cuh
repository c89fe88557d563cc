// A thread's tiles of the state in step.cuh.
#pragma once

#include "gdn/step/token.cuh"

namespace gdn::step {

template <class Config>
class Patch : Shape<Config> {
  using S = Shape<Config>;
  static constexpr int kRows = 4 * S::kRowQuads, kColumns = 4 * S::kColumnQuads;

  // The elements of one access. With kPairedQuads, a thread's two quads of a 16-bit row are
  // neighbours, so that they move together and a row's threads fill a cache line.
  static constexpr int kRun = Config::kPairedQuads ? 8 : 4;
  using Run = common::Packed<typename Config::State, kRun>;

  const int first_column;
  float state[kRows][kColumns] = {};

 public:
  DEVICE Patch(View<typename Config::State, 2> matrix, int first_column)
      : first_column(first_column) {
    each_run(matrix, [](auto line, int first, int size, auto element) {
      if constexpr (Config::kPairedQuads) {
        // Another block reads the other half of the row at about the same time.
        Run run;
        ptx::load_with_neighbours(run.word, line.data + first);
#pragma unroll
        for (int i = 0; i < kRun; ++i) element(i) = run[i];
      } else {
        const Quad quad = common::load_quad(line, first, size);
#pragma unroll
        for (int i = 0; i < kRun; ++i) element(i) = quad.at[i];
      }
    });
  }

  DEVICE void store(View<typename Config::State, 2> matrix) {
    each_run(matrix, [](auto line, int first, int size, auto element) {
      if constexpr (Config::kVectorizedPool) {
        *reinterpret_cast<Run*>(line.data + first) = Run::of(element);
      } else {
        common::store_rounded(line, first, size, {element(0), element(1), element(2), element(3)});
      }
    });
  }

  DEVICE void decay_rows(const Shared<Config>& shared) {
#pragma unroll
    for (int j = 0; j < S::kRowQuads; ++j) {
      const Quad decay = reinterpret_cast<const Quad&>(shared.decay[S::first_row(j)]);
#pragma unroll
      for (int i = 0; i < 4 * kColumns; ++i) state[4 * j + i % 4][i / 4] *= decay.at[i % 4];
    }
  }

  // Leaves the thread's partial sums of k S, q S and the dot products in shared memory.
  DEVICE void read(const Token<Config>& token, Shared<Config>& shared) const {
    Quad by_key[S::kColumnQuads] = {}, by_query[S::kColumnQuads] = {}, dots = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float q = token.q[r / 4][r % 4], k = token.k[r / 4][r % 4];
      dots = {fmaf(q, k, dots.at[0]), fmaf(k, k, dots.at[1]), fmaf(q, q, dots.at[2])};
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        by_key[c / 4].at[c % 4] = fmaf(k, state[r][c], by_key[c / 4].at[c % 4]);
        by_query[c / 4].at[c % 4] = fmaf(q, state[r][c], by_query[c / 4].at[c % 4]);
      }
    }
    auto& sums = shared.sums[S::row_thread()];
#pragma unroll
    for (int j = 0; j < S::kColumnQuads; ++j) {
      sums.by_key[S::shared_quad(j)] = by_key[j];
      sums.by_query[S::shared_quad(j)] = by_query[j];
    }
    if (S::column_thread() == 0) sums.dots = dots;
  }

  // S = e^g S + k (x) delta
  DEVICE void write(const Token<Config>& token, const Shared<Config>& shared) {
#pragma unroll
    for (int j = 0; j < S::kColumnQuads; ++j) {
      const Quad delta = shared.delta[S::shared_quad(j)];
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        const int r = i / 4;
        float& x = state[r][4 * j + i % 4];
        x = fmaf(token.k[r / 4][r % 4], delta.at[i % 4],
                 Config::kByChannel ? x : x * shared.decay[0]);
      }
    }
  }

 private:
  // Calls visit(line, first, line's size, element) for each run inside the state. A line is a row
  // or a column, whichever is dense, and element(i) is the patch's float& for line[first + i].
  template <class Visit>
  DEVICE void each_run(View<typename Config::State, 2> matrix, Visit visit) {
    constexpr bool kByKeys = Config::kKeysDense;
    constexpr int kLines = kByKeys ? kColumns : kRows, kRuns = (kByKeys ? kRows : kColumns) / kRun;
    constexpr int kLineThreads = kByKeys ? S::kColumnThreads : kRowThreads;
    const auto row = [&](int r) { return S::first_row(r / 4) + r % 4; };
    const auto column = [&](int c) { return first_column + 4 * S::column_quad(c / 4) + c % 4; };
    auto line = kByKeys ? matrix.head(column(0)) : matrix[row(0)];
#pragma unroll
    for (int n = 0; n < kLines; ++n) {
#pragma unroll
      for (int j = 0; j < kRuns; ++j) {
        const int r = kByKeys ? 4 * j : n, c = kByKeys ? n : 4 * j;
        if (kRows * kRowThreads > Config::kKeySize && row(r) >= Config::kKeySize) continue;
        if (S::kSlabs * S::kSlab > Config::kValueSize && column(c) >= Config::kValueSize) continue;
        visit(common::quads_of<Config::kVectorizedPool>(line), kByKeys ? row(r) : column(c),
              kByKeys ? Config::kKeySize : Config::kValueSize,
              [&](int i) -> float& { return kByKeys ? state[r + i][c] : state[r][c + i]; });
      }
      ptx::walk(line.data, (n % 4 < 3 ? 1 : 4 * kLineThreads - 3) * matrix.stride[kByKeys]);
    }
  }
};

}  // namespace gdn::step
