// The two consumer warpgroups of segment_gradients. Each owns 64 tokens as its rows, and
// accumulates their dQ and dK in registers.
//
// The segment's token pairs form 64 x 64 squares. A warpgroup visits the diagonal square of its own
// tokens twice, with its rows as the later and as the earlier token, and the off-diagonal square
// once, so both have the same work. A pair's weight is thus computed twice, once for each of its
// tokens, with the same rounding. That is what lets it cancel in dg.
//
// With normalisation, the accumulators hold 1 / |q| and 1 / |k| times the gradients of the unit
// rows. Their component along the row is projected out at the end.
//
// With gains (gains.cuh) they hold their gain times that, and only the mantissas of 1 / |q| and
// 1 / |k|. Powers of two change no rounding, so a pair's two weights still cancel. Z then stays as
// it is in shared memory, and transfer.cuh makes dV of it.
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
class Consumer {
  using Element = typename Config::Element;
  using Beta = typename Config::Beta;
  using PackedVector = common::Packed<Element, 8>;
  using BlockRow = common::BlockRow;
  using Sums = Accumulator[8];
  static constexpr bool kGains = kHasGains<Config>;

  const Call<Config>& call;
  Shared& shared;
  const u32 segment;      // counts the block's earlier segments
  const int half, block;  // which 64 tokens of the segment, and which 16 of those

  Sums grad_q = {}, grad_k = {};
  float q_dot_grad = 0.f, k_dot_grad = 0.f;  // q.grad_q and k.grad_k so far, for row lane % 2
  RowValues diagonal = {};     // the lane's partial sum of the weights of the terms s = t
  float query_gain, key_gain;  // the accumulators' last, since the next segment replaces `gains`

 public:
  DEVICE Consumer(const Call<Config>& call, Shared& shared, u32 segment, u32 warp)
      : call(call), shared(shared), segment(segment), half(warp / 4 % 2), block(warp % 4) {}

  DEVICE void run(int heads) {
    if constexpr (Config::kNormalize) {
      shared.keys_full.wait(segment);
      compute_scales(shared.k, shared.key_scale);
      shared.queries_full.wait(segment);
      compute_scales(shared.q, shared.query_scale);
      sync_warps();
    }
    for (int i = 0; i < heads; ++i) add_head(segment * heads + i);
    store();
  }

 private:
  DEVICE static void sync_warps() { ptx::sync_threads<1, kConsumerThreads>(); }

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

  // The inverse norms of the lane's rows. A row of zeros is stored with scale 0, since it adds
  // nothing to other rows' gradients. It has a gradient of its own, though, which needs the true
  // scale.
  DEVICE RowValues scales(PerToken& stored) const {
    if constexpr (!Config::kNormalize) return {1.f, 1.f};
    const RowValues x = of_rows(stored);
    return RowValues::of([&](int n) { return x.slot[n] == 0.f ? inverse_norm(0.f) : x.slot[n]; });
  }

  // Returns how much each row's dot product with its accumulator has grown since the last call. dc
  // is built from these differences, since an accumulator for each head and each term would not fit
  // into the registers.
  DEVICE float dot_increment(Rows& rows, const Sums& sums, float& running_dot) const {
    const float before = running_dot;
    running_dot = dot<Element>(own_rows(rows), [&](int j, const Accumulator&) {
                    return sums[j];
                  }).scattered();
    return running_dot - before;
  }

  // The same for grad_q and grad_k, as a term of dc.
  DEVICE float query_increment() {
    const float x = dot_increment(shared.q, grad_q, q_dot_grad);
    return kGains ? x * own_row(undoing(shared.query_scale, shared.gains.grad_q().gain)) : x;
  }
  DEVICE float key_increment() {
    const float x = dot_increment(shared.k, grad_k, k_dot_grad);
    return kGains ? x * own_row(undoing(shared.key_scale, shared.gains.grad_k().gain)) : x;
  }
  DEVICE static float own_row(const RowValues& x) { return lane() % 2 ? x.slot[1] : x.slot[0]; }

  // The factor that an accumulator's rows carry, and the one that completes it to `scales`.
  DEVICE RowValues carried(PerToken& stored, const SumGain& sum) const {
    const RowValues x = scales(stored);
    if constexpr (!kGains) return x;
    return RowValues::of([&](int n) { return common::mantissa_of(x.slot[n]) * sum.gain; });
  }
  DEVICE RowValues undoing(PerToken& stored, float gain) const {
    const RowValues x = scales(stored);
    return RowValues::of(
        [&](int n) { return common::power_of(x.slot[n]) * inverse_of_power(gain); });
  }

  DEVICE RowValues query_weight() const {
    return carried(shared.query_scale, shared.gains.grad_q()) * call.scale;
  }
  DEVICE RowValues key_weight() const {
    return of_rows(shared.beta) * carried(shared.key_scale, shared.gains.grad_k());
  }

  // A weight for a product with E, or with what shared.grad_v holds: dV, or with gains Z.
  DEVICE RowValues for_errors(const RowValues& weight) const {
    return kGains ? weight * shared.gains.forward().inverse_errors : weight;
  }
  DEVICE RowValues for_grad_v(const RowValues& weight) const {
    return kGains ? weight * shared.gains.reverse().inverse_errors : weight;
  }
  DEVICE RowValues grad_v_weight() const {
    return kGains ? for_grad_v(key_weight()) : scales(shared.key_scale);
  }

  DEVICE void add_head(u32 item) {
    add_states(item);
    ptx::arrive(shared.states_empty[item]);

    shared.grad_v_full.wait(item);
    const auto keys = [&](int n) { return scaled(shared.key_scale, n, shared.beta.for_block(n)); };
    // Where Z has become dV, a product with it needs no further beta.
    const auto keys_for_grad_v = [&](int n) {
      return kGains ? keys(n) : scaled(shared.key_scale, n, {1.f, 1.f, 1.f, 1.f});
    };
    const auto queries = [&](int n) {
      return scaled(shared.query_scale, n, {call.scale, call.scale, call.scale, call.scale});
    };
    const auto ignore = [](auto&&...) {};
#pragma unroll 1
    for (int other = 0; other <= half; ++other) {
      start_square<true>(grad_q, shared.grad_out, shared.error, shared.k, other,
                         for_errors(query_weight()), keys,
                         [&](auto&&... block) { add_diagonal(block...); });
      start_square<true>(grad_k, shared.grad_v, shared.error, shared.k, other,
                         for_errors(grad_v_weight()) * -1.f, keys, ignore);
      finish();
    }
    shared.queries_full.wait(segment);
    add_grad_c(query_increment());
    add_grad_c(key_increment());

    // The right operand of the dot products is released as soon as the last square has them.
    const auto release_after = [&](int other, common::BarrierRing<1>& barrier) {
      return [&barrier, other](const Accumulator&, int j, int) {
        if (j == 0) ptx::arrive(barrier[0], other == 1);
      };
    };
#pragma unroll 1
    for (int other = half; other < 2; ++other) {
      start_square<false>(grad_k, shared.error, shared.grad_out, shared.q, other,
                          for_errors(key_weight()), queries,
                          release_after(other, shared.grad_out_empty));
      start_square<false>(grad_k, shared.error, shared.grad_v, shared.k, other,
                          for_grad_v(for_errors(key_weight())) * -1.f, keys_for_grad_v,
                          release_after(other, shared.errors_empty));
      finish();
    }
    add_grad_c(-key_increment());
    if constexpr (kGains)
      query_gain = shared.gains.grad_q().gain, key_gain = shared.gains.grad_k().gain;
    ptx::arrive(shared.grad_c_full[item]);
  }

  // Adds the terms with S and dS, and computes dv and dbeta.
  DEVICE void add_states(u32 item) {
    shared.states_full.wait(item);
    float state_dot;
    if constexpr (kGains) {
      state_dot = dot_of_states_with_gains(item);
      lower_gain(grad_q, q_dot_grad, shared.gains.grad_q().change);
      lower_gain(grad_k, k_dot_grad, shared.gains.grad_k().change);
    } else {
      state_dot = dot_of_states();
      ptx::pin(state_dot);
      shared.grad_out_full.wait(item);
    }
    state_dot = common::sum_lanes(state_dot) * ptx::exp2(shared.log2_decay[kSegment - 1]);
    float& end_term = shared.end_term[4 * half + block];
    if (lane() == 0) end_term = state_dot;
    const auto from_start = [&] { return of_rows(shared.log2_decay).exp2(); };
    const auto to_end = [&] {
      const float last = shared.log2_decay[kSegment - 1];
      return (RowValues{last, last} + of_rows(shared.log2_decay) * -1.f).exp2();
    };

    start_weighted(grad_q, shared.grad_out, shared.state, shared.gains.forward(),
                   query_weight() * from_start());
    shared.errors_full.wait(item);
    finish_values(item);
    finish();
    start_weighted(grad_k, shared.error, shared.grad_state, shared.gains.reverse(),
                   for_errors(key_weight()) * to_end());
    shared.keys_full.wait(segment);
    finish();
    const float written = key_increment();
    const float all_written = common::sum_lanes(lane() % 4 < 2 ? written : 0.f);
    add_grad_c<true>(-written);
    if (lane() == 0) end_term += all_written;
    start_weighted(grad_k, shared.grad_v, shared.state, shared.gains.forward(),
                   grad_v_weight() * from_start() * -1.f);
    finish();
  }

  template <bool kFirst = false>
  DEVICE void add_grad_c(float sum) {
    int t = token(lane() % 2);
    ptx::pin(t);
    if (lane() % 4 < 2) shared.grad_c[t] = kFirst ? sum : shared.grad_c[t] + sum;
  }

  DEVICE void finish() {
    ptx::wgmma_wait<0>();
    ptx::pin(grad_q);
    ptx::pin(grad_k);
  }

  // The thread's partial sum of S.dS.
  DEVICE float dot_of_states() const {
    float sums[4] = {};
#pragma unroll 4
    for (int first = 0; first < sizeof(Checkpoint) / sizeof(PackedVector);
         first += kConsumerThreads) {
      const int n = first + threadIdx.x;
      const PackedVector x = ((const PackedVector*)&shared.state)[n],
                         y = ((const PackedVector*)&shared.grad_state)[n];
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[e % 4] = fmaf(x[e], y[e], sums[e % 4]);
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // The same with gains. They differ between the eight parts, and arrive only with dO.
  DEVICE float dot_of_states_with_gains(u32 item) const {
    float parts[8] = {}, sum = 0.f;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int n = j * kConsumerThreads + threadIdx.x;
      const PackedVector x = ((const PackedVector*)&shared.state)[n],
                         y = ((const PackedVector*)&shared.grad_state)[n];
#pragma unroll
      for (int e = 0; e < 8; ++e) parts[j] = fmaf(x[e], y[e], parts[j]);
    }
#pragma unroll
    for (float& part : parts) ptx::pin(part);
    shared.grad_out_full.wait(item);
    const HeadGains& gains = shared.gains;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      sum =
          fmaf(parts[j] * gains.forward().inverse_state[j], gains.reverse().inverse_state[j], sum);
    }
    return sum;
  }

  DEVICE static void lower_gain(Sums& sums, float& running_dot, float change) {
    if (__shfl_sync(common::kAllLanes, change, 0) == 1.f) return;
#pragma unroll
    for (Accumulator& sum : sums) sum = common::scaled(sum, change);
    running_dot *= change;
  }

  // sums += diag(weight) rows state, in two halves along the inner dimension: the second is
  // weighted while the first is being multiplied.
  DEVICE void start_weighted(Sums& sums, Rows& rows, const Checkpoint& state,
                             const ScanGains& gains, RowValues weight) {
    const BlockRow warp_rows = own_rows(rows);
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      Operand left[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const RowValues factor = kGains ? weight * gains.inverse_state[first + j] : weight;
        left[j] = round_block<Element>(factor.times(load_widened<Element>(warp_rows, first + j)));
      }
      ptx::pin(left);
      common::continue_product_nn<Element>(sums, left, &state, first);
    }
  }

  // Stores dbeta, and turns Z into dV. With gains, it brings E and Z to their common ones instead.
  DEVICE void finish_values(u32 item) {
    const BlockRow errors = own_rows(shared.error), grad_errors = own_rows(shared.grad_v);
    const RowValues beta = of_rows(shared.beta);
    const auto load = [&](const BlockRow& rows, u32 j, const ScanGains& gains) {
      if constexpr (!kGains) return load_widened<Element>(rows, j);
      const Operand x = common::scaled(rows.load(j), gains.to_common[half][j]);
      rows.store(j, x);
      return make_block([&](int e) { return common::widen_element<Element>(x, e); });
    };
    Accumulator dots = {};
#pragma unroll 2  // unrolled further, ptxas loads more than it has registers for
    for (u32 j = 0; j < 8; ++j) {
      const Accumulator error = load(errors, j, shared.gains.forward());
      const Accumulator z = load(grad_errors, j, shared.gains.reverse());
      dots = make_block([&](int e) { return fmaf(z.value[e], error.value[e], dots.value[e]); });
      if constexpr (!kGains) grad_errors.store(j, round_block<Element>(beta.times(z)));
    }
    ptx::fence_async_proxy();
    ptx::arrive(shared.grad_v_full[item]);
    int t = token(lane() % 2);
    ptx::pin(t);
    const View<Beta, 1> grad_beta = {(Beta*)shared.grad_beta, call.grad_beta.stride[1]};
    grad_beta.store_if(lane() % 4 < 2 && t < shared.tokens, t,
                       for_grad_v(for_errors(RowValues::totals(dots))).scattered());
  }

  // For each row t, and over the tokens s of half `other` (s < t with kEarlier, otherwise s > t):
  //
  //     sums_t += sum_s D weight_t (left_t.right_s) column(s) keys_s
  //
  // `visit` is called with each block of the unweighted dot products.
  template <bool kEarlier, class Column, class Visit>
  DEVICE void start_square(Sums& sums, Rows& left, Rows& right, Rows& keys, int other,
                           const RowValues& weight, Column column, Visit visit) {
    Accumulator dots[4];
    common::start_shared_product_nt<Element>(dots, left[half], right[other]);
    const RowValues c = of_rows(shared.log2_decay);
    // How many tokens the lane's first row lies after its first column.
    int distance = token(0) - 64 * other - fragment_column(0);
    ptx::pin(distance);
    finish();
    ptx::pin(dots);
    Operand weighted[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const ColumnValues column_c = shared.log2_decay.for_block(4 * other + j);
      const ColumnValues factor = column(4 * other + j);
      visit(dots[j], j, distance);
      weighted[j] = round_block<Element>(make_block([&](int e) {
        const float decay = ptx::exp2(kEarlier ? c(e) - column_c(e) : column_c(e) - c(e));
        const float x = dots[j].value[e] * decay * (weight(e) * factor(e));
        return (kEarlier ? distance > offset(j, e) : distance < offset(j, e)) ? x : 0.f;
      }));
    }
    ptx::pin(weighted);
    common::start_product_nn<Element>(sums, weighted, keys[other]);
  }

  DEVICE static ColumnValues scaled(const PerToken& scales, int block, const ColumnValues& x) {
    return Config::kNormalize ? x * scales.for_block(block) : x;
  }

  // The value of `distance` at which element e of block j pairs a token with itself.
  DEVICE static constexpr int offset(int j, int e) {
    return 16 * j + e % 2 + e / 4 * 8 - e / 2 % 2 * 8;
  }

  // Collects beta_t (dO_t.E_t), the weight of the terms s = t, which start_square masks out.
  DEVICE void add_diagonal(const Accumulator& dots, int j, int distance) {
    const RowValues beta = for_errors(of_rows(shared.beta));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const bool on_diagonal = e / 4 == common::row_slot(e) && distance == offset(j, e);
      if (on_diagonal) diagonal.slot[e / 4] = fmaf(dots.value[e], beta(e), diagonal.slot[e / 4]);
    }
    diagonal.pin();
  }

  DEVICE static void undo_gain(Sums& sums, float& running_dot, const RowValues& factor) {
#pragma unroll
    for (Accumulator& sum : sums) sum = factor.times(sum);
    running_dot *= own_row(factor);
  }

  // Adds the terms s = t, applies the gradient of the normalisation, and overwrites Q and K with dQ
  // and dK.
  DEVICE void store() {
    const RowValues query_scale = scales(shared.query_scale), key_scale = scales(shared.key_scale);
    const RowValues weight =
        diagonal.summed() * (scales(shared.query_scale) * call.scale) * key_scale;
    if constexpr (kGains) {
      undo_gain(grad_q, q_dot_grad, undoing(shared.query_scale, query_gain));
      undo_gain(grad_k, k_dot_grad, undoing(shared.key_scale, key_gain));
    }
    const BlockRow queries = own_rows(shared.q), keys = own_rows(shared.k);
    RowValues project_q = {}, project_k = {};
    if constexpr (Config::kNormalize) {
      const RowValues both = weight * dot<Element>(queries, [&](int j, const Accumulator&) {
                               return load_widened<Element>(keys, j);
                             });
      project_q =
          (RowValues::gathered(q_dot_grad) + both.summed()) * query_scale * query_scale * -1.f;
      project_k = (RowValues::gathered(k_dot_grad) + both.summed()) * key_scale * key_scale * -1.f;
    }
    sync_warps();  // other warps' products may still be reading these rows
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const Accumulator q = load_widened<Element>(queries, j), k = load_widened<Element>(keys, j);
      const auto put = [&](const BlockRow& rows, const Accumulator& sum, const Accumulator& same,
                           const Accumulator& other, const RowValues& project) {
        rows.store(j, round_block<Element>(make_block([&](int e) {
                     const float x = fmaf(weight(e), other.value[e], sum.value[e]);
                     return Config::kNormalize ? fmaf(project(e), same.value[e], x) : x;
                   })));
      };
      put(queries, grad_q[j], q, k, project_q);
      put(keys, grad_k[j], k, q, project_k);
    }
    ptx::arrive(shared.grad_qk_full[segment]);
  }
};

template <class Config>
DEVICE void consume(const Call<Config>& call, Shared& shared, int warp) {
  const int heads = call.value_heads / call.key_heads;
  for (u32 segment = 0;; ++segment) {
    shared.states_full.wait(segment * heads);
    if (__shfl_sync(common::kAllLanes, shared.is_complete, 0)) return;
    Consumer<Config>(call, shared, segment, warp).run(heads);
  }
}

}  // namespace gdn::sm90_backward
