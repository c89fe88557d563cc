// The token loop of call.cuh with the state in registers and everything else in shared memory.
//
// A block owns 32 value columns of one head. Warp w holds quarter w of the rows, and lane l column
// l. All warps meet at two barriers a token. The first makes the quarters' sums k^T S visible. The
// second does so for their sums q^T S and for the next token's q and k, which were prefetched while
// this token was computed. All arithmetic is float32.
#pragma once

#include "gdn/token_column.cuh"
#include "ptx/shared.cuh"

namespace gdn::token_pipe {

constexpr int kThreads = 32 * kQuarters;

template <class Config>
struct alignas(16) Shared {
  static constexpr int kRows = ColumnQuarter<Config>::kRows;
  float k[kQuarters][kRows], q[kQuarters][kRows];
  float key_state[kQuarters][32], query_state[kQuarters][32];
  float key_key[kQuarters][32], query_query[kQuarters][32];
  float decay[kQuarters][Config::kByChannel ? kRows : 1];
};

DEVICE float add_quarters(const float (&part)[kQuarters][32]) {
  return (part[0][lane()] + part[1][lane()]) + (part[2][lane()] + part[3][lane()]);
}

// The next token, prefetched into registers. Each warp loads its own quarter of the rows.
template <class Config>
struct Prefetch {
  static constexpr int kRows = ColumnQuarter<Config>::kRows;
  static constexpr int kEach = common::ceil_div(kRows, 32);
  float k[kEach], q[kEach], g[kEach];
  TokenScalars scalars;

  DEVICE void load(const ColumnQuarter<Config>& part, int token) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = part.first_row + 32 * i + lane();
      k[i] = part.job.k()[token].load_padded(row, Config::kKeySize);
      q[i] = part.job.q()[token].load_padded(row, Config::kKeySize);
      if constexpr (Config::kByChannel)
        g[i] = part.job.g()[token].load_padded(row, Config::kKeySize);
    }
    scalars = part.load_scalars(token);
  }

  DEVICE void store(Shared<Config>& shared, int quarter) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int row = 32 * i + lane();
      if (row < kRows) {
        shared.k[quarter][row] = k[i];
        shared.q[quarter][row] = q[i];
        if constexpr (Config::kByChannel) shared.decay[quarter][row] = expf(g[i]);
      }
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Part = ColumnQuarter<Config>;
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const typename Part::Job job(call);
  const int quarter = common::warp();
  Part part(job, quarter, lane());

  Prefetch<Config> next;
  if (job.length > 0) {
    next.load(part, 0);
    next.store(shared, quarter);
  }
  __syncthreads();
  for (int token = 0; token < job.length; ++token) {
    const TokenScalars scalars = next.scalars;
    next.load(part, min(token + 1, job.length - 1));
    float k[Part::kRows], q[Part::kRows];
#pragma unroll
    for (int i = 0; i < Part::kRows; ++i) {
      k[i] = shared.k[quarter][i];
      q[i] = shared.q[quarter][i];
    }

    const auto row_decay = [&](int i) { return shared.decay[quarter][i]; };
    KeySums sums = part.decay_and_read(scalars.gate, row_decay, k, q);
    shared.key_state[quarter][lane()] = sums.key_state;
    if constexpr (Config::kNormalize) {
      shared.key_key[quarter][lane()] = sums.key_key;
      shared.query_query[quarter][lane()] = sums.query_query;
    }
    __syncthreads();
    sums.key_state = add_quarters(shared.key_state);
    if constexpr (Config::kNormalize) {
      sums.key_key = add_quarters(shared.key_key);
      sums.query_query = add_quarters(shared.query_query);
    }

    shared.query_state[quarter][lane()] = part.update_and_read(scalars, sums, k, q);
    next.store(shared, quarter);
    __syncthreads();
    if (quarter == 0) part.store_output(token, add_quarters(shared.query_state));
  }
  part.store_state();
}

}  // namespace gdn::token_pipe
