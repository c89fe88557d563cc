// The consumer warpgroup of scan.cuh, which carries the state from chunk to chunk.
//
// Everything is held transposed, with value columns as rows, so that each result is the register
// operand of the next product:
//
//     S^T [K; Q]^T                             wgmma
//     Delta^T = (V^T - S^T K^T e^c) M^T        mma.sync, on the triangle's three blocks
//     Delta^T e^(c_last - c) K                 wgmma
//     O^T = S^T Q^T e^c + Delta^T P^T          mma.sync
//
// Value columns never mix, so they may be assigned to rows in any order. The order used here makes
// a lane's two columns adjacent in memory.
#pragma once

#include "gdn/sm90_fp32/shared.cuh"

namespace gdn::sm90_fp32::scan {

template <class Config>
class Consumer {
  static constexpr int kLimbs = Config::kLimbs;
  using Split = Block<kLimbs>;
  using Pair = common::Vector<float, 2>;

  const Job<Config>& job;
  Shared<Config>& shared;
  const int first_column;  // the first of the lane's two columns, within the slab
  Accumulator state[8];

 public:
  DEVICE Consumer(const Job<Config>& job, Shared<Config>& shared, int warp)
      : job(job), shared(shared), first_column(16 * warp + lane() / 4 * 2) {
    job.template load_state<kSize>([&](auto visit) { each_element(visit); });
  }

  DEVICE void step(int chunk) {
    Stage<kLimbs>& stage = shared.stage(chunk);
    PreparedChunk<kLimbs>& prepared = stage.prepared;
    shared.stage_full.wait(chunk);
    Accumulator read[4];  // S^T K^T, then S^T Q^T
    start_product<false>(read, state, stage.keys);

    Accumulator values[2];
    common::ColumnValues from_start[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      values[j] = load(stage.values, j);
      from_start[j] = prepared.from_start.for_block(j);
    }
    Split m[3], p[3];
    prepared.m.load(m);
    shared.output_empty.wait_for_predecessor(chunk);
    ptx::wgmma_wait<0>();
    ptx::pin(read);

    Accumulator delta[2] = {};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      // The subtraction comes before the rounding, since v and what the state recalls may nearly
      // cancel.
      const Split residual = Split::of(make_block(
          [&](int e) { return values[j].value[e] - from_start[j](e) * read[j].value[e]; }));
#pragma unroll
      for (int i = j; i < 2; ++i) delta[i] = product(residual, m[i + j], delta[i]);
    }

    // The update has its own accumulator: tensor cores truncate their sums, which would wear down a
    // long-lived state if they added into S itself.
    const Accumulator written[2] = {scale_columns(delta[0], prepared.to_end.for_block(0)),
                                    scale_columns(delta[1], prepared.to_end.for_block(1))};
    Accumulator update[8];
    start_product<true>(update, written, stage.keys);

    prepared.p.load(p);
    const Split split_delta[2] = {Split::of(delta[0]), Split::of(delta[1])};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Accumulator output = scale_columns(read[2 + i], from_start[i]);
#pragma unroll
      for (int j = 0; j <= i; ++j) output = product(split_delta[j], p[i + j], output);
      store(shared.output(chunk), i, output);
    }
    ptx::arrive(shared.output_full[chunk]);

    // e^c_last comes from a shuffle rather than another load, since the arrivals below could
    // overtake a load whose value is still unused.
    const float chunk_decay = __shfl_sync(common::kAllLanes, from_start[1].slot[3], 3);
    ptx::wgmma_wait<0>();
    ptx::pin(update);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      state[j] = make_block(
          [&](int e) { return fmaf(state[j].value[e], chunk_decay, update[j].value[e]); });
    }
    __syncwarp();
    ptx::arrive(shared.stage_empty[chunk]);
    ptx::arrive_at(rank() ^ 1, shared.stage_empty[chunk], lane() == 0);
  }

  DEVICE void store_state() {
    job.template store_state<kSize>([&](auto visit) { each_element(visit); });
  }

 private:
  // sum = left * [K; Q]^T, or left * K with kTransposed. The second limb of `left` is computed
  // while the first is being multiplied.
  template <bool kTransposed, int kSums, int kSteps>
  DEVICE static void start_product(Accumulator (&sum)[kSums], const Accumulator (&left)[kSteps],
                                   const Keys<kLimbs>& keys) {
    ptx::pin(sum);
#pragma unroll
    for (int p = 0; p < kLimbs; ++p) {
      Operand limb[kSteps];
#pragma unroll
      for (int j = 0; j < kSteps; ++j) limb[j] = Split::of(left[j]).limb[p];
      ptx::pin(limb);
      ptx::wgmma_fence();
#pragma unroll
      for (int n = 0; n < (kLimbs - p) * kSteps; ++n) {
        const int j = n % kSteps;
        const u64 right = keys.terms(kLimbs - 1 - p - n / kSteps, j, kTransposed);
        if (p + n == 0) {
          ptx::wgmma<Limb<kLimbs>, false, kTransposed>(sum, limb[j], right);
        } else {
          ptx::wgmma<Limb<kLimbs>, true, kTransposed>(sum, limb[j], right);
        }
      }
    }
    ptx::wgmma_commit();
  }

  // Where elements e and e + 2 of block j lie: one token, in the lane's two columns.
  DEVICE Pair& pair(Slab& slab, int j, int e) const {
    return reinterpret_cast<Pair*>(slab.rows[16 * j + fragment_column(e)])[first_column / 2];
  }

  DEVICE Accumulator load(Slab& slab, int j) const {
    const Pair pairs[4] = {pair(slab, j, 0), pair(slab, j, 1), pair(slab, j, 4), pair(slab, j, 5)};
    return make_block([&](int e) { return pairs[common::column_slot(e)].at[common::row_slot(e)]; });
  }

  DEVICE void store(Slab& slab, int j, const Accumulator& x) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (common::row_slot(e) == 0) pair(slab, j, e) = {x.value[e], x.value[e + 2]};
    }
  }

  template <class Visit>
  DEVICE void each_element(Visit visit) {
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int j = i / 8, e = i % 8;
      visit(16 * j + fragment_column(e), job.first_column + first_column + common::row_slot(e),
            state[j].value[e]);
    }
  }
};

template <class Config>
DEVICE void consume(const Job<Config>& job, Shared<Config>& shared, int warp) {
  Consumer<Config> consumer(job, shared, warp);
  for (int chunk = 0; chunk * kChunk < job.length; ++chunk) consumer.step(chunk);
  consumer.store_state();
}

}  // namespace gdn::sm90_fp32::scan
