// The preparing warpgroup of a producer group in chunk_mma. It computes T and P, which do not
// depend on the state. The two groups take alternate chunks, and producer_broadcast.cuh copies
// their results to the consumer blocks.
//
// N and P are computed transposed, so that one product, K [K; Q]^T, gives both. Warp w holds the
// earlier tokens s = 16w to 16w + 15 as rows, and the later token t is the column. Only the blocks
// j >= w matter.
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
  // K [K; Q]^T stalls the scan less if it is issued in three bursts, but a producer group that also
  // normalises has no time for the pauses.
  static constexpr int kBurst = Config::kNormalize ? 8 : 3;

  Shared<Config>& shared;
  ProducerShared& producer;
  const int group, warp, row = 16 * warp + fragment_row(0);
  const float scale;
  const LeadIn<Config> lead_in;

  // e^(c_t - c_s) times the factors of token s, which are earlier_beta and 1 / |k_s|. Entries with
  // t < s hold garbage.
  Accumulator decay[4];
  RowValues earlier_beta = {1.f, 1.f};  // beta_s in the forward passes, and 1 in reverse
  TokenValues later_beta;               // beta_t, used only in reverse

 public:
  DEVICE Preparation(const Jobs<Config>& jobs, Shared<Config>& shared, int group, int warp)
      : shared(shared),
        producer(shared.producer),
        group(group),
        warp(warp),
        scale(query_scale_of(jobs.call)),
        lead_in(jobs.lead_in()) {}

  // T has to wait for the invert warp, so P and the next chunk's decays are computed meanwhile.
  DEVICE void run() {
    if constexpr (kQueries) clear_p();
    // With gains the same steps are cut into iterations elsewhere, since ptxas would spill.
    constexpr bool kGatesFirst = kHasGains<Config>;
    bool more = kGatesFirst || take_gates(group);
#pragma unroll 1
    for (u32 item = group; more; item += kProducerGroups) {
      if constexpr (kGatesFirst) {
        const bool exists = take_gates(item);
        if (item >= kProducerGroups) {
          store_t(item - kProducerGroups);
          arrive_as_warp(producer.t_full[item / kProducerGroups - 1]);
        }
        if (!exists) break;
      }
      lead_in.has(item) ? store_n_and_p<false>(item) : store_n_and_p<kQueries>(item);
      if constexpr (!kGatesFirst) {
        more = take_gates(item + kProducerGroups);
        store_t(item);
        arrive_as_warp(producer.t_full[item / kProducerGroups]);
      }
    }
  }

 private:
  template <bool kWithP>
  DEVICE void store_n_and_p(u32 item) {
    Accumulator products[kWithP ? 8 : 4];  // K K^T, then K Q^T
    multiply(item, products);
    store_n(item, products);
    arrive_as_warp(producer.n_full[0]);
    if constexpr (kWithP) store_p(item, products + 4);
    if constexpr (kQueries) arrive_as_warp(producer.p_full[item / kProducerGroups]);
  }

  DEVICE static void sync_warps() { ptx::sync_threads<1, kWarpgroup>(); }

  DEVICE RowValues of_rows(PerToken& vector) const { return {vector[row], vector[row + 8]}; }

  // Returns blocks[warp] by selects, since registers cannot be indexed at run time.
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

  // Zeroes P's blocks above the diagonal. Once is enough, since nothing else is ever stored there.
  DEVICE void clear_p() {
    for (u32 item = group; item < kStages; item += kProducerGroups) {
      for (int j = 0; j < warp; ++j) shared.stage(item).p.store_transposed(j, warp, {});
    }
  }

  // Waits for the chunk's gates and computes `decay`. Returns false if no chunk is left.
  DEVICE bool take_gates(u32 item) {
    producer.gates_full.wait(item / kProducerGroups);
    const TokenValues later(producer.log2_decay);
    const RowValues earlier = of_rows(producer.log2_decay);
    if constexpr (kReverse) {
      later_beta = TokenValues(producer.beta);
    } else {
      earlier_beta = of_rows(producer.beta);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      decay[j] = make_block([&](int e) { return ptx::exp2(later(j, e) - earlier(e)); });
      // With norms, normalize_keys applies beta together with 1 / |k|.
      if constexpr (!Config::kNormalize) decay[j] = earlier_beta.times(decay[j]);
    }
    ptx::pin(decay);
    return !producer.is_finished;
  }

  template <int kCount>
  DEVICE void multiply(u32 item, Accumulator (&products)[kCount]) {
    Stage& stage = shared.stage(item);
    shared.keys_full.wait(item);
    common::start_shared_product_nt<Element, kCount == 8 ? kBurst : 8>(products, &stage.k,
                                                                       &stage.k);
    shared.stage_empty.wait_for_predecessor(item);
    ptx::wgmma_wait<0>();
    ptx::pin(products);
  }

  // The keys' squared norms are the diagonal of K K^T.
  DEVICE void measure_keys(const Accumulator* key_key, PerToken& scales) {
    const auto stored = [](float squares) {
      return Config::kNormalize ? row_scale(squares) : squares;
    };
    const Accumulator own = on_diagonal(key_key);
    const bool odd = row % 2;
    if (lane() % 4 == lane() / 8) {
      scales[row] = stored(odd ? own.value[1] : own.value[0]);
      scales[row + 8] = stored(odd ? own.value[7] : own.value[6]);
    }
    // Otherwise only the gates warp reads them, after n_full.
    if constexpr (Config::kNormalize || kMeasuresQueries<Config>) sync_warps();
  }

  DEVICE void normalize_keys(PerToken& scales) {
    const RowValues earlier = of_rows(scales) * earlier_beta;
#pragma unroll
    for (int j = 0; j < 4; ++j) decay[j] = earlier.times(decay[j]);
  }

  DEVICE void store_n(u32 item, const Accumulator* key_key) {
    PerToken& scales = producer.norms_of(item).key_scale;
    if constexpr (kMeasuresKeys<Config>) measure_keys(key_key, scales);
    if constexpr (Config::kNormalize) normalize_keys(scales);
    Accumulator n[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      common::ColumnValues weight = {-1.f, -1.f, -1.f, -1.f};
      if constexpr (kReverse) weight = weight * later_beta.block[j];
      if constexpr (Config::kNormalize) weight = weight * scales.for_block(j);
      n[j] = scale_columns(decayed(key_key, j), weight);
    }
    producer.diagonal[warp].store(on_diagonal(n));
#pragma unroll
    for (int j = 1; j < 4; ++j) {
      if (j > warp) Triangle{shared.stage(item).t, warp}.store(j, n[j]);
    }
  }

  DEVICE void store_p(u32 item, const Accumulator* key_query) {
    if constexpr (kMeasuresQueries<Config>) producer.query_norms_full.wait(item / kProducerGroups);
    float scale = this->scale;
    if constexpr (kMeasuresQueries<Config> && !Config::kNormalize)
      scale = producer.norms_of(item).p_gain();
    const int gap = fragment_column(0) - fragment_row(0);
    // The causal mask for a packed pair of elements near the diagonal: it keeps those with t >= s.
    const u32 diagonal = gap >= 0 ? ~0u : gap == -1 ? 0xffff0000u : 0u;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < warp) continue;
      common::ColumnValues weight = {scale, scale, scale, scale};
      if constexpr (Config::kNormalize) weight = producer.norms_of(item).query_scale.for_block(j);
      Operand block = round_block<Element>(scale_columns(decayed(key_query, j), weight));
      if (j == warp) block.pair[0] &= diagonal, block.pair[1] = 0, block.pair[3] &= diagonal;
      shared.stage(item).p.store_transposed(j, warp, block);
    }
  }

  DEVICE void store_t(u32 item) {
    Tile& t = shared.stage(item).t;
    Operand inverse[4];
    producer.diagonal_full.wait(item / kProducerGroups);
    Triangle{t, warp}.solve<Element>(inverse);
    sync_warps();  // T overwrites the blocks that other warps may still be reading
#pragma unroll
    for (int j = 0; j < 4; ++j) t.store(warp, j, inverse[j]);
    if constexpr (kHasGains<Config> && !Config::kNormalize) {
      const float growth = common::largest(inverse);
      if (lane() == 0) shared.factors_of(item).bounds.growth[warp] = growth;
    }
  }
};

}  // namespace gdn::sm90
