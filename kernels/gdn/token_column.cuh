// The arithmetic that token_pipe and token_warp share, so that their results agree bit for bit.
//
// Four threads hold a column of the state, a quarter of its rows each. A sum over the column runs
// through each quarter in order, and the quarters are added as (0 + 1) + (2 + 3). Products are
// spelled out as fmaf or __fmul_rn, so that the compiler cannot fuse them differently in the two
// kernels.
#pragma once

#include "gdn/call.cuh"

namespace gdn {

constexpr int kQuarters = 4;

// k^T S, k . k and q . q over a column or a quarter of one, before the token's update.
struct KeySums {
  float key_state, key_key, query_query;
};

// What a thread needs of one token besides q and k.
struct TokenScalars {
  float value, gate, beta;
};

template <class Config>
struct ColumnQuarter {
  static constexpr int kRows = common::ceil_div(Config::kKeySize, kQuarters);
  using Job = gdn::Job<Config, 32>;

  const Job& job;
  int first_row, column;
  float state[kRows];

  DEVICE ColumnQuarter(const Job& job, int quarter, int column_in_slab)
      : job(job), first_row(quarter * kRows), column(job.first_column + column_in_slab) {
    job.template load_state<kQuarters * kRows>([&](auto visit) { each_element(visit); });
  }

  DEVICE TokenScalars load_scalars(int token) const {
    TokenScalars scalars = {job.v()[token].load_padded(column, Config::kValueSize)};
    if constexpr (!Config::kByChannel) scalars.gate = widen(job.g()[token]);
    scalars.beta = widen(job.beta()[token]);
    return scalars;
  }

  // Decays the state, with kByChannel by row_decay(i), and returns this quarter's sums.
  template <class RowDecay>
  DEVICE KeySums decay_and_read(float gate, RowDecay row_decay, const float (&k)[kRows],
                                const float (&q)[kRows]) {
    const float decay = expf(gate);
    KeySums sums = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      state[i] = __fmul_rn(state[i], Config::kByChannel ? row_decay(i) : decay);
      sums.key_state = fmaf(k[i], state[i], sums.key_state);
      if constexpr (Config::kNormalize) {
        sums.key_key = fmaf(k[i], k[i], sums.key_key);
        sums.query_query = fmaf(q[i], q[i], sums.query_query);
      }
    }
    return sums;
  }

  // Takes the sums over all quarters, updates the state, and returns this quarter's part of q^T S.
  DEVICE float update_and_read(const TokenScalars& token, const KeySums& sums,
                               const float (&k)[kRows], const float (&q)[kRows]) {
    const float key_scale = Config::kNormalize ? inverse_norm(sums.key_key) : 1.f;
    const float residual = fmaf(-key_scale, sums.key_state, token.value);
    const float delta = __fmul_rn(__fmul_rn(token.beta, key_scale), residual);
    float query_state = 0.f;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      state[i] = fmaf(k[i], delta, state[i]);
      query_state = fmaf(q[i], state[i], query_state);
    }
    return Config::kNormalize ? __fmul_rn(query_state, inverse_norm(sums.query_query))
                              : query_state;
  }

  DEVICE void store_output(int token, float query_state) const {
    if (Job::has_column(column)) {
      job.out()[token][column] =
          narrow<typename Config::Output>(__fmul_rn(query_state, job.call.scale));
    }
  }

  DEVICE void store_state() {
    job.template store_state<kQuarters * kRows>([&](auto visit) { each_element(visit); });
  }

 private:
  template <class Visit>
  DEVICE void each_element(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) visit(first_row + i, column, state[i]);
  }
};

}  // namespace gdn
