// The two warpgroups of segment_gradients. Each owns 64 tokens, its rows, and holds their dQ and
// dK.
//
// Of the four 64 x 64 squares of token pairs, a warpgroup meets its own from both sides and the
// other one's from one, so both have the same work. A pair's weight is thus formed twice, once by
// each of its tokens, with the same rounding; that is what lets it cancel in dg.
//
// With normalised rows the sums are 1 / |q| and 1 / |k| times the gradients of the unit rows, and
// lose their part along the row at the end.
#pragma once

#include "common/packed.cuh"
#include "gdn/sm90/rows.cuh"
#include "gdn/sm90_backward/shared.cuh"
#include "ptx/barrier.cuh"
#include "ptx/tma.cuh"

namespace gdn::sm90_backward {

using common::ColumnValues;
using sm90::dot, sm90::load_widened, sm90::RowValues;

template <class Config>
class Products {
  using Element = typename Config::Element;
  using Beta = typename Config::Beta;
  using Piece = common::Packed<Element, 8>;
  using BlockRow = common::BlockRow;
  using Sums = Accumulator[8];

  const Call<Config>& call;
  Shared& shared;
  const u32 segment;      // its number among the block's
  const int half, block;  // of the segment's tokens, and of the half's

  Sums grad_q = {}, grad_k = {};
  float along_q = 0.f, along_k = 0.f;  // q.grad_q and k.grad_k so far, of row lane % 2
  RowValues own = {};                  // the lane's share of the weight of the terms s = t

 public:
  DEVICE Products(const Call<Config>& call, Shared& shared, u32 segment, u32 warp)
      : call(call), shared(shared), segment(segment), half(warp / 4 % 2), block(warp % 4) {}

  DEVICE void run(int heads) {
    if constexpr (Config::kNormalize) {
      shared.keys_loaded.wait(segment);
      compute_scales(shared.k, shared.key_scale);
      shared.queries_loaded.wait(segment);
      compute_scales(shared.q, shared.query_scale);
      sync_warps();
    }
    for (int i = 0; i < heads; ++i) add_head(segment * heads + i);
    store();
  }

 private:
  DEVICE static void sync_warps() { ptx::sync_threads<1, kProductThreads>(); }

  DEVICE int token(int slot) const { return 64 * half + 16 * block + fragment_row(2 * slot); }

  DEVICE RowValues of_rows(PerToken& vector) const {
    return RowValues::of([&](int slot) { return vector[token(slot)]; });
  }

  DEVICE BlockRow own_rows(Rows& rows) const { return {rows[half], block}; }

  DEVICE void compute_scales(Rows& rows, PerToken& stored) {
    const RowValues squares = sm90::sum_squares<Element>(own_rows(rows));
    if (lane() % 4 > 0) return;
    stored[token(0)] = row_scale(squares.slot[0]);
    stored[token(1)] = row_scale(squares.slot[1]);
  }

  // A row of zeros adds nothing to the other rows' gradients, but has one of its own.
  DEVICE RowValues scales(PerToken& stored) const {
    if constexpr (!Config::kNormalize) return {1.f, 1.f};
    const RowValues x = of_rows(stored);
    return RowValues::of([&](int n) { return x.slot[n] == 0.f ? inverse_norm(0.f) : x.slot[n]; });
  }

  // What has been added to the sums along the rows since the last call. Sums for each head and
  // each term would not fit into the registers.
  DEVICE float growth(Rows& rows, const Sums& sums, float& along) const {
    const float before = along;
    along = dot<Element>(own_rows(rows), [&](int j, const Accumulator&) {
              return sums[j];
            }).scattered();
    return along - before;
  }

  DEVICE RowValues query_weight() const { return scales(shared.query_scale) * call.scale; }
  DEVICE RowValues key_weight() const { return of_rows(shared.beta) * scales(shared.key_scale); }

  DEVICE void add_head(u32 item) {
    add_states(item);
    ptx::arrive(shared.states_free[item]);

    shared.grad_v_ready.wait(item);
    const auto bare_keys = [&](int n) { return scaled(shared.key_scale, n, {1.f, 1.f, 1.f, 1.f}); };
    const auto keys = [&](int n) { return scaled(shared.key_scale, n, shared.beta.for_block(n)); };
    const auto queries = [&](int n) {
      return scaled(shared.query_scale, n, {call.scale, call.scale, call.scale, call.scale});
    };
    const auto ignore = [](auto&&...) {};
#pragma unroll 1
    for (int other = 0; other <= half; ++other) {
      start_square<true>(grad_q, shared.grad_out, shared.error, shared.k, other, query_weight(),
                         keys, [&](auto&&... block) { add_own(block...); });
      start_square<true>(grad_k, shared.grad_v, shared.error, shared.k, other,
                         scales(shared.key_scale) * -1.f, keys, ignore);
      finish();
    }
    shared.queries_loaded.wait(segment);
    add_slopes(growth(shared.q, grad_q, along_q));
    add_slopes(growth(shared.k, grad_k, along_k));

    // Once the last square's dots are there, its right operand is free.
    const auto free_after = [&](int other, common::BarrierRing<1>& barrier) {
      return [&barrier, other](const Accumulator&, int j, int) {
        if (j == 0) ptx::arrive(barrier[0], other == 1);
      };
    };
#pragma unroll 1
    for (int other = half; other < 2; ++other) {
      start_square<false>(grad_k, shared.error, shared.grad_out, shared.q, other, key_weight(),
                          queries, free_after(other, shared.outs_free));
      start_square<false>(grad_k, shared.error, shared.grad_v, shared.k, other, key_weight() * -1.f,
                          bare_keys, free_after(other, shared.errors_free));
      finish();
    }
    add_slopes(-growth(shared.k, grad_k, along_k));
    ptx::arrive(shared.slopes_ready[item]);
  }

  // The terms with S and dS, and dv and dbeta.
  DEVICE void add_states(u32 item) {
    shared.states_loaded.wait(item);
    float overlap = overlap_of_states();
    ptx::pin(overlap);
    shared.outs_loaded.wait(item);
    overlap = common::sum_lanes(overlap) * ptx::exp2(shared.log2_decay[kSegment - 1]);
    float& carried = shared.carried[4 * half + block];
    if (lane() == 0) carried = overlap;
    const auto from_start = [&] { return of_rows(shared.log2_decay).exp2(); };
    const auto to_end = [&] {
      const float last = shared.log2_decay[kSegment - 1];
      return (RowValues{last, last} + of_rows(shared.log2_decay) * -1.f).exp2();
    };

    start_weighted(grad_q, shared.grad_out, shared.state, query_weight() * from_start());
    shared.errors_loaded.wait(item);
    finish_values(item);
    finish();
    start_weighted(grad_k, shared.error, shared.grad_state, key_weight() * to_end());
    shared.keys_loaded.wait(segment);
    finish();
    const float written = growth(shared.k, grad_k, along_k);
    const float all_written = common::sum_lanes(lane() % 4 < 2 ? written : 0.f);
    add_slopes<true>(-written);
    if (lane() == 0) carried += all_written;
    start_weighted(grad_k, shared.grad_v, shared.state,
                   scales(shared.key_scale) * from_start() * -1.f);
    finish();
  }

  template <bool kFirst = false>
  DEVICE void add_slopes(float sum) {
    int t = token(lane() % 2);
    ptx::pin(t);
    if (lane() % 4 < 2) shared.slopes[t] = kFirst ? sum : shared.slopes[t] + sum;
  }

  DEVICE void finish() {
    ptx::wgmma_wait<0>();
    ptx::pin(grad_q);
    ptx::pin(grad_k);
  }

  // The thread's share of S.dS.
  DEVICE float overlap_of_states() const {
    float sums[4] = {};
#pragma unroll 4
    for (int first = 0; first < sizeof(Checkpoint) / sizeof(Piece); first += kProductThreads) {
      const int n = first + threadIdx.x;
      const Piece x = ((const Piece*)&shared.state)[n], y = ((const Piece*)&shared.grad_state)[n];
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[e % 4] = fmaf(x[e], y[e], sums[e % 4]);
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // sums += weight rows state. One half of the terms is multiplied while the next is made ready.
  DEVICE void start_weighted(Sums& sums, Rows& rows, const Checkpoint& state, RowValues weight) {
    const BlockRow mine = own_rows(rows);
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      Operand left[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        left[j] = round_block<Element>(weight.times(load_widened<Element>(mine, first + j)));
      }
      ptx::pin(left);
      common::continue_product_nn<Element>(sums, left, &state, first);
    }
  }

  // Stores dbeta, and turns Z into dV.
  DEVICE void finish_values(u32 item) {
    const BlockRow errors = own_rows(shared.error), grad_errors = own_rows(shared.grad_v);
    const RowValues beta = of_rows(shared.beta);
    Accumulator dots = {};
#pragma unroll 2  // any further, and ptxas loads more than it has registers for
    for (u32 j = 0; j < 8; ++j) {
      const Accumulator error = load_widened<Element>(errors, j);
      const Accumulator z = load_widened<Element>(grad_errors, j);
      dots = make_block([&](int e) { return fmaf(z.value[e], error.value[e], dots.value[e]); });
      grad_errors.store(j, round_block<Element>(beta.times(z)));
    }
    ptx::fence_async_proxy();
    ptx::arrive(shared.grad_v_ready[item]);
    int t = token(lane() % 2);
    ptx::pin(t);
    const View<Beta, 1> grad_beta = {(Beta*)shared.grad_beta, call.grad_beta.stride[1]};
    grad_beta.store_if(lane() % 4 < 2 && t < shared.tokens, t, RowValues::totals(dots).scattered());
  }

  // sums += sum over the tokens s of half `other` of D weight (left.right_s) column(s) keys_s,
  // where s is earlier than the row with kEarlier, else later. `see` gets each block of dots.
  template <bool kEarlier, class Column, class See>
  DEVICE void start_square(Sums& sums, Rows& left, Rows& right, Rows& keys, int other,
                           const RowValues& weight, Column column, See see) {
    Accumulator dots[4];
    common::start_shared_product_nt<Element>(dots, left[half], right[other]);
    const RowValues c = of_rows(shared.log2_decay);
    int ahead = token(0) - 64 * other - fragment_column(0);  // of the lane's first column
    ptx::pin(ahead);
    finish();
    ptx::pin(dots);
    Operand weighted[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const ColumnValues theirs = shared.log2_decay.for_block(4 * other + j);
      const ColumnValues factor = column(4 * other + j);
      see(dots[j], j, ahead);
      weighted[j] = round_block<Element>(make_block([&](int e) {
        const float decay = ptx::exp2(kEarlier ? c(e) - theirs(e) : theirs(e) - c(e));
        const float x = dots[j].value[e] * decay * (weight(e) * factor(e));
        return (kEarlier ? ahead > offset(j, e) : ahead < offset(j, e)) ? x : 0.f;
      }));
    }
    ptx::pin(weighted);
    common::start_product_nn<Element>(sums, weighted, keys[other]);
  }

  DEVICE static ColumnValues scaled(const PerToken& scales, int block, const ColumnValues& x) {
    return Config::kNormalize ? x * scales.for_block(block) : x;
  }

  // Element e of block j pairs a token with itself where `ahead` is this.
  DEVICE static constexpr int offset(int j, int e) {
    return 16 * j + e % 2 + e / 4 * 8 - e / 2 % 2 * 8;
  }

  DEVICE void add_own(const Accumulator& dots, int j, int ahead) {
    const RowValues beta = of_rows(shared.beta);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const bool on_diagonal = e / 4 == common::row_slot(e) && ahead == offset(j, e);
      if (on_diagonal) own.slot[e / 4] = fmaf(dots.value[e], beta(e), own.slot[e / 4]);
    }
    own.pin();
  }

  // Adds the terms s = t, and puts dQ and dK in the place of Q and K.
  DEVICE void store() {
    const RowValues query_scale = scales(shared.query_scale), key_scale = scales(shared.key_scale);
    const RowValues weight = own.summed() * query_weight() * key_scale;
    const BlockRow queries = own_rows(shared.q), keys = own_rows(shared.k);
    RowValues back_q = {}, back_k = {};
    if constexpr (Config::kNormalize) {
      const RowValues both = weight * dot<Element>(queries, [&](int j, const Accumulator&) {
                               return load_widened<Element>(keys, j);
                             });
      back_q = (RowValues::gathered(along_q) + both.summed()) * query_scale * query_scale * -1.f;
      back_k = (RowValues::gathered(along_k) + both.summed()) * key_scale * key_scale * -1.f;
    }
    sync_warps();  // the other warps' products read these rows
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const Accumulator q = load_widened<Element>(queries, j), k = load_widened<Element>(keys, j);
      const auto put = [&](const BlockRow& rows, const Accumulator& sum, const Accumulator& same,
                           const Accumulator& other, const RowValues& back) {
        rows.store(j, round_block<Element>(make_block([&](int e) {
                     const float x = fmaf(weight(e), other.value[e], sum.value[e]);
                     return Config::kNormalize ? fmaf(back(e), same.value[e], x) : x;
                   })));
      };
      put(queries, grad_q[j], q, k, back_q);
      put(keys, grad_k[j], k, q, back_k);
    }
    ptx::arrive(shared.keys_done[segment]);
  }
};

template <class Config>
DEVICE void multiply(const Call<Config>& call, Shared& shared, int warp) {
  const int heads = call.value_heads / call.key_heads;
  for (u32 segment = 0;; ++segment) {
    shared.states_loaded.wait(segment * heads);
    if (__shfl_sync(common::kAllLanes, shared.has_ended, 0)) return;
    Products<Config>(call, shared, segment, warp).run(heads);
  }
}

}  // namespace gdn::sm90_backward
