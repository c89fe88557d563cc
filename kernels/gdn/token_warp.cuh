// The token loop of call.cuh with no shared memory and no block barrier.
//
// A block owns 32 value columns of one head, and each warp works independently on eight of them:
// lane l holds quarter l % 4 of column l / 4. The eight lanes that hold the same quarter share the
// loads of its rows of q and k, one token ahead, and exchange them by shuffles. All arithmetic is
// float32.
#pragma once

#include "gdn/token_column.cuh"

namespace gdn::token_warp {

constexpr int kThreads = 128;
constexpr int kWarpColumns = 32 / kQuarters;

// One token's q, k or g, spread over the warp. Of a quarter's eight lanes, number r % 8 holds row
// r.
template <class Config>
struct SpreadRow {
  static constexpr int kRows = ColumnQuarter<Config>::kRows;
  static constexpr int kEach = common::ceil_div(kRows, kWarpColumns);
  float held[kEach];

  template <class Element>
  DEVICE void load(View<const Element, 1> row, int first_row) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      held[i] =
          row.load_padded(first_row + kWarpColumns * i + lane() / kQuarters, Config::kKeySize);
    }
  }

  // Row r of the lane's quarter.
  DEVICE float operator()(int r) const {
    const int holder = r % kWarpColumns * kQuarters + lane() % kQuarters;
    return __shfl_sync(common::kAllLanes, held[r / kWarpColumns], holder);
  }

  DEVICE void gather(float (&quarter)[kRows]) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) quarter[r] = (*this)(r);
  }

  DEVICE SpreadRow exponentials() const {
    SpreadRow result;
#pragma unroll
    for (int i = 0; i < kEach; ++i) result.held[i] = expf(held[i]);
    return result;
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Part = ColumnQuarter<Config>;
  const typename Part::Job job(call);
  Part part(job, lane() % kQuarters, threadIdx.x / kQuarters);

  SpreadRow<Config> next_k, next_q, next_g = {};
  TokenScalars next_scalars;
  const auto prefetch = [&](int token) {
    next_k.load(job.k()[token], part.first_row);
    next_q.load(job.q()[token], part.first_row);
    if constexpr (Config::kByChannel) next_g.load(job.g()[token], part.first_row);
    next_scalars = part.load_scalars(token);
  };

  if (job.length > 0) prefetch(0);
  for (int token = 0; token < job.length; ++token) {
    const SpreadRow<Config> spread_k = next_k, spread_q = next_q, decays = next_g.exponentials();
    const TokenScalars scalars = next_scalars;
    prefetch(min(token + 1, job.length - 1));
    float k[Part::kRows], q[Part::kRows];
    spread_k.gather(k);
    spread_q.gather(q);

    KeySums sums = part.decay_and_read(scalars.gate, decays, k, q);
    sums.key_state = common::sum_lanes<kQuarters>(sums.key_state);
    if constexpr (Config::kNormalize) {
      sums.key_key = common::sum_lanes<kQuarters>(sums.key_key);
      sums.query_query = common::sum_lanes<kQuarters>(sums.query_query);
    }
    const float output = common::sum_lanes<kQuarters>(part.update_and_read(scalars, sums, k, q));
    if (lane() % kQuarters == 0) part.store_output(token, output);
  }
  part.store_state();
}

}  // namespace gdn::token_warp
