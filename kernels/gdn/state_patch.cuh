// A thread's patch of the state in token_fast and chunk_fma, whose four consumer warps keep the
// state in registers.
//
// Eight consecutive lanes share Config::kLaneColumns columns and take their rows four at a time:
//
//     rows       0-3   4-7   ...  28-31  32-35  ...
//     lane % 8    0     1           7      0
//
// The eight lanes thus read 128 consecutive bytes of a staged q or k at once, and each number read
// serves several columns. With one column a thread, shared memory would be the limit instead of
// arithmetic.
#pragma once

#include "gdn/call.cuh"

namespace gdn {

constexpr int kConsumerWarps = 4;
constexpr int kRowLanes = 8;

template <class Config>
struct StatePatch {
  static constexpr int kColumns = Config::kLaneColumns;
  static constexpr int kWarpColumns = 32 / kRowLanes * kColumns;
  static constexpr int kBlockColumns = kConsumerWarps * kWarpColumns;
  static constexpr int kQuads = common::ceil_div(Config::kKeySize, 4 * kRowLanes);
  static constexpr int kRows = 4 * kQuads;
  static constexpr int kPaddedKeySize = kRows * kRowLanes;
  using Job = gdn::Job<Config, kBlockColumns>;
  using Columns = common::Vector<float, kColumns>;

  // This thread's rows of a token's q, k or decays.
  struct Rows {
    common::Quad quad[kQuads];

    DEVICE explicit Rows(const common::Quad* staged) {
#pragma unroll
      for (int j = 0; j < kQuads; ++j) quad[j] = staged[kRowLanes * j + lane() % kRowLanes];
    }

    DEVICE float operator[](int i) const { return quad[i / 4].at[i % 4]; }
  };

  float state[kRows][kColumns];

  // The thread's first column, relative to the block's slab.
  DEVICE static int first_column() { return threadIdx.x / kRowLanes * kColumns; }

  DEVICE explicit StatePatch(const Job& job) {
    job.template load_state<kPaddedKeySize>([&](auto visit) { each_element(job, visit); });
  }

  DEVICE void store(const Job& job) {
    job.template store_state<kPaddedKeySize>([&](auto visit) { each_element(job, visit); });
  }

  // This thread's part of x^T S, to be summed over the eight lanes.
  DEVICE Columns read(const Rows& x) const {
    Columns sum = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) sum.at[c] = fmaf(x[i], state[i][c], sum.at[c]);
    }
    return sum;
  }

  DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) state[i / kColumns][i % kColumns] *= factor;
  }

  DEVICE void scale(const Rows& factors) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i)
      state[i / kColumns][i % kColumns] *= factors[i / kColumns];
  }

  // S += k (x) delta
  DEVICE void add(const Rows& k, const Columns& delta) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) state[i][c] = fmaf(k[i], delta.at[c], state[i][c]);
    }
  }

 private:
  template <class Visit>
  DEVICE void each_element(const Job& job, Visit visit) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = 4 * (i / 4 * kRowLanes + lane() % kRowLanes) + i % 4;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        visit(row, job.first_column + first_column() + c, state[i][c]);
      }
    }
  }
};

}  // namespace gdn
