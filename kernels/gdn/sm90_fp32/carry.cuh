// The warpgroup of scan.cuh that carries the state from chunk to chunk.
//
// It holds everything transposed, value columns as rows, so that each result is the next product's
// register operand:
//
//     S^T [K; Q]^T                             wgmma
//     Delta^T = (V^T - S^T K^T e^c) M^T        mma.sync, on the triangle's three blocks
//     Delta^T e^(c_last - c) K                 wgmma
//     O^T = S^T Q^T e^c + Delta^T P^T          mma.sync
//
// The order of the columns is free, and is chosen so that a lane's two are neighbours.
#pragma once

#include "gdn/sm90_fp32/shared.cuh"

namespace gdn::sm90_fp32::scan {

template <class Config>
class Carrier {
  static constexpr int kLimbs = Config::kLimbs;
  using Split = Block<kLimbs>;
  using Pair = common::Vector<float, 2>;

  const Job<Config>& job;
  Shared<Config>& shared;
  const int first_column;  // of the lane's two, within the slab
  Accumulator state[8];

 public:
  DEVICE Carrier(const Job<Config>& job, Shared<Config>& shared, int warp)
      : job(job), shared(shared), first_column(16 * warp + lane() / 4 * 2) {
    job.template load_state<kSize>([&](auto visit) { each_element(visit); });
  }

  DEVICE void step(int chunk) {
    Stage<kLimbs>& stage = shared.stage(chunk);
    PreparedChunk<kLimbs>& record = stage.record;
    shared.loaded.wait(chunk);
    Accumulator read[4];  // by K, then by Q
    start_product<false>(read, state, stage.keys);

    Accumulator values[2];
    common::ColumnValues from_start[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      values[j] = load(stage.values, j);
      from_start[j] = record.from_start.for_block(j);
    }
    Split m[3], p[3];
    record.m.load(m);
    shared.output_free.wait_for_predecessor(chunk);
    ptx::wgmma_wait<0>();
    ptx::pin(read);

    Accumulator delta[2] = {};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      // Subtracted before rounding: v and what the state recalls may nearly cancel.
      const Split surprise = Split::of(make_block(
          [&](int e) { return values[j].value[e] - from_start[j](e) * read[j].value[e]; }));
#pragma unroll
      for (int i = j; i < 2; ++i) delta[i] = product(surprise, m[i + j], delta[i]);
    }

    // Not summed into S itself: tensor cores truncate, which would wear down a long-lived state.
    const Accumulator written[2] = {scale_columns(delta[0], record.to_end.for_block(0)),
                                    scale_columns(delta[1], record.to_end.for_block(1))};
    Accumulator update[8];
    start_product<true>(update, written, stage.keys);

    record.p.load(p);
    const Split split_delta[2] = {Split::of(delta[0]), Split::of(delta[1])};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Accumulator output = scale_columns(read[2 + i], from_start[i]);
#pragma unroll
      for (int j = 0; j <= i; ++j) output = product(split_delta[j], p[i + j], output);
      store(shared.output(chunk), i, output);
    }
    ptx::arrive(shared.output_ready[chunk]);

    // Not loaded again: the arrivals below could overtake a load whose value is still unused.
    const float whole_chunk = __shfl_sync(common::kAllLanes, from_start[1].slot[3], 3);
    ptx::wgmma_wait<0>();
    ptx::pin(update);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      state[j] = make_block(
          [&](int e) { return fmaf(state[j].value[e], whole_chunk, update[j].value[e]); });
    }
    __syncwarp();
    ptx::arrive(shared.stage_free[chunk]);
    ptx::arrive_at(rank() ^ 1, shared.stage_free[chunk], lane() == 0);
  }

  DEVICE void store_state() {
    job.template store_state<kSize>([&](auto visit) { each_element(visit); });
  }

 private:
  // sum = left * [K; Q]^T, or left * K with kPlain. The second limb of `left` is worked out while
  // the first is being multiplied.
  template <bool kPlain, int kSums, int kSteps>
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
        const u64 right = keys.terms(kLimbs - 1 - p - n / kSteps, j, kPlain);
        if (p + n == 0) {
          ptx::wgmma<Limb<kLimbs>, false, kPlain>(sum, limb[j], right);
        } else {
          ptx::wgmma<Limb<kLimbs>, true, kPlain>(sum, limb[j], right);
        }
      }
    }
    ptx::wgmma_commit();
  }

  // Elements e and e + 2 of block j.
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
DEVICE void carry(const Job<Config>& job, Shared<Config>& shared, int warp) {
  Carrier<Config> carrier(job, shared, warp);
  for (int chunk = 0; chunk * kChunk < job.length; ++chunk) carrier.step(chunk);
  carrier.store_state();
}

}  // namespace gdn::sm90_fp32::scan
