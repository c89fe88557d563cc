// The warpgroup of chunk_mma that computes what does not depend on the state: T and P. Two teams
// take turns, and publish.cuh takes their results to the blocks that scan.
//
// N and P are made transposed, so that one product gives both: warp w holds the earlier tokens
// s = 16w to 16w + 15 as rows, and the later token t is the column. Only blocks j >= w matter.
#pragma once

#include "gdn/sm90/rows.cuh"
#include "gdn/sm90/shared.cuh"
#include "ptx/barrier.cuh"
#include "ptx/math.cuh"

namespace gdn::sm90 {

template <class Config>
class Preparation {
  using Element = typename Config::Element;
  static constexpr bool kQueries = kReadsQueries<Config>;
  static constexpr bool kReverse = Config::kPass == Pass::kReverse;
  // The wide product stalls the scan less in three parts, but a team with norms has no time for
  // that.
  static constexpr int kBurst = kQueries && !Config::kNormalize ? 3 : 8;

  Shared<Config>& shared;
  Desk& desk;
  const int team, warp, row = 16 * warp + fragment_row(0);
  const float scale;

  Accumulator decay[4];  // e^(c_t - c_s), times all else that belongs to s; junk where t < s
  RowValues earlier_beta = {1.f, 1.f};  // forwards; it joins the keys' norms, if there are any
  TokenValues later_beta;               // in reverse

 public:
  DEVICE Preparation(const Call<Config>& call, Shared<Config>& shared, int team, int warp)
      : shared(shared),
        desk(shared.desk(team)),
        team(team),
        warp(warp),
        scale(query_scale_of(call)) {}

  // The way to T leads through the inverter, so P and the next decays are made while that works.
  DEVICE void run() {
    if constexpr (kQueries) clear_p();
    bool more = take_gates(team);
#pragma unroll 1
    for (u32 item = team; more; item += kTeams) {
      Accumulator products[kQueries ? 8 : 4];  // K K^T, then K Q^T
      multiply(item, products);
      store_n(item, products);
      arrive_as_warp(desk.n_stored[0]);
      if constexpr (kQueries) {
        store_p(item, products + 4);
        arrive_as_warp(desk.p_stored[item / kTeams]);
      }
      more = take_gates(item + kTeams);
      store_t(item);
      arrive_as_warp(desk.t_stored[item / kTeams]);
    }
  }

 private:
  DEVICE void sync_warps() const {
    Config::kHasProducerBlock&& team ? ptx::sync_threads<2, kWarpgroup>()
                                     : ptx::sync_threads<1, kWarpgroup>();
  }

  DEVICE RowValues of_rows(PerToken& vector) const { return {vector[row], vector[row + 8]}; }

  DEVICE Accumulator on_diagonal(const Accumulator* blocks) const {
    return make_block([&](int e) {
      const float upper = warp % 2 ? blocks[1].value[e] : blocks[0].value[e];
      const float lower = warp % 2 ? blocks[3].value[e] : blocks[2].value[e];
      return warp / 2 ? lower : upper;
    });
  }

  DEVICE Accumulator decayed(const Accumulator* products, int j) const {
    return make_block([&](int e) { return products[j].value[e] * decay[j].value[e]; });
  }

  // Once, since nothing else is ever stored above the diagonal.
  DEVICE void clear_p() {
    for (u32 item = team; item < kStages; item += kTeams) {
      for (int j = 0; j < warp; ++j) shared.stage(item).p.store_transposed(j, warp, {});
    }
  }

  // False if there is no such chunk.
  DEVICE bool take_gates(u32 item) {
    desk.gates_loaded.wait(item / kTeams);
    const TokenValues later(desk.log2_decay);
    const RowValues earlier = of_rows(desk.log2_decay);
    if constexpr (kReverse) {
      later_beta = TokenValues(desk.beta);
    } else {
      earlier_beta = of_rows(desk.beta);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      decay[j] = make_block([&](int e) { return ptx::exp2(later(j, e) - earlier(e)); });
      if constexpr (!Config::kNormalize) decay[j] = earlier_beta.times(decay[j]);
    }
    ptx::pin(decay);
    return !desk.is_finished;
  }

  template <int kBlocks>
  DEVICE void multiply(u32 item, Accumulator (&products)[kBlocks]) {
    Stage& stage = shared.stage(item);
    shared.keys_loaded.wait(item);
    common::start_shared_product_nt<Element, kBurst>(products, &stage.k, &stage.k);
    shared.stage_free.wait_for_predecessor(item);
    ptx::wgmma_wait<0>();
    ptx::pin(products);
  }

  // The keys' norms are on the diagonal of K K^T.
  DEVICE void normalize_keys(const Accumulator* key_key, PerToken& scales) {
    const Accumulator own = on_diagonal(key_key);
    const bool odd = row % 2;
    if (lane() % 4 == lane() / 8) {
      scales[row] = row_scale(odd ? own.value[1] : own.value[0]);
      scales[row + 8] = row_scale(odd ? own.value[7] : own.value[6]);
    }
    sync_warps();
    const RowValues earlier = of_rows(scales) * earlier_beta;
#pragma unroll
    for (int j = 0; j < 4; ++j) decay[j] = earlier.times(decay[j]);
  }

  DEVICE void store_n(u32 item, const Accumulator* key_key) {
    PerToken& scales = desk.norms_of(item).key_scale;
    if constexpr (Config::kNormalize) normalize_keys(key_key, scales);
    Accumulator n[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      common::ColumnValues weight = {-1.f, -1.f, -1.f, -1.f};
      if constexpr (kReverse) weight = weight * later_beta.block[j];
      if constexpr (Config::kNormalize) weight = weight * scales.for_block(j);
      n[j] = scale_columns(decayed(key_key, j), weight);
    }
    desk.diagonal[warp].store(on_diagonal(n));
#pragma unroll
    for (int j = 1; j < 4; ++j) {
      if (j > warp) Triangle{shared.stage(item).t, warp}.store(j, n[j]);
    }
  }

  DEVICE void store_p(u32 item, const Accumulator* key_query) {
    if constexpr (Config::kNormalize) desk.queries_measured.wait(item / kTeams);
    const int gap = fragment_column(0) - fragment_row(0);
    const u32 diagonal = gap >= 0 ? ~0u : gap == -1 ? 0xffff0000u : 0u;  // of a pair
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < warp) continue;
      common::ColumnValues weight = {scale, scale, scale, scale};
      if constexpr (Config::kNormalize) weight = desk.norms_of(item).query_scale.for_block(j);
      Operand block = round_block<Element>(scale_columns(decayed(key_query, j), weight));
      if (j == warp) block.pair[0] &= diagonal, block.pair[1] = 0, block.pair[3] &= diagonal;
      shared.stage(item).p.store_transposed(j, warp, block);
    }
  }

  DEVICE void store_t(u32 item) {
    Tile& t = shared.stage(item).t;
    Operand inverse[4];
    desk.inverted.wait(item / kTeams);
    Triangle{t, warp}.solve<Element>(inverse);
    sync_warps();  // T takes the triangle's place
#pragma unroll
    for (int j = 0; j < 4; ++j) t.store(warp, j, inverse[j]);
  }
};

}  // namespace gdn::sm90
