// The warpgroup of chunk_mma that computes what does not depend on the state: M, P and the decay
// factors. The two blocks take turns, and each mirrors its results into the other.
// Warp w holds rows t = 16w to 16w + 15 of every matrix; columns are the earlier token s.
#pragma once

#include "gdn/hopper/shared.cuh"
#include "ptx/barrier.cuh"
#include "ptx/math.cuh"
#include "ptx/tma.cuh"

namespace gdn::hopper {

DEVICE void sync_preparing_warps() { ptx::sync_threads<1, kWarpgroup>(); }

// A thread sums one row: the first 64 threads of K, the others of Q.
template <class Element>
DEVICE void compute_norms(Shared& shared, Stage& stage, int thread) {
  const int t = thread % kChunk;
  Tile* tiles = thread < kChunk ? stage.k : stage.q;
  float squares[4] = {};
#pragma unroll
  for (int p = 0; p < 16; ++p) {
    const Tile::Piece piece = tiles[p / 8].piece(t, p % 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float x = common::widen_from_pair<Element>(piece.at[i / 2], i % 2);
      squares[i % 4] = fmaf(x, x, squares[i % 4]);
    }
  }
  const float sum = (squares[0] + squares[1]) + (squares[2] + squares[3]);
  (thread < kChunk ? shared.key_scale : shared.query_scale)[t] = row_scale(sum);
}

template <class Config>
DEVICE float scale_of(PerToken& scales, int t) {
  return Config::kNormalize ? scales[t] : 1.f;
}

template <class Config>
DEVICE void compute_factors(Factors& factors, Shared& shared, Gates& gates, int thread) {
  const int t = thread % kChunk;
  const float c = gates.log2_decay[t], last = gates.log2_decay[kChunk - 1];
  const float key_scale = scale_of<Config>(shared.key_scale, t);
  if (thread < kChunk) {
    factors.key_from_start[t] = ptx::exp2(c) * key_scale;
    factors.query_from_start[t] = ptx::exp2(c) * scale_of<Config>(shared.query_scale, t);
  } else {
    factors.key_to_end[t] = ptx::exp2(last - c) * key_scale;
    if (t == 0) factors.whole_chunk = ptx::exp2(last);
  }
}

// Block (warp, j) of e^(c_t - c_s) / |k_s| for s <= t, and zero elsewhere.
template <class Config>
DEVICE Accumulator decay_block(Shared& shared, Gates& gates, int warp, int j) {
  const common::ColumnValues earlier = gates.log2_decay.for_block(j);
  const Accumulator decay = make_block([&](int e) {
    const int t = 16 * warp + fragment_row(e), s = 16 * j + fragment_column(e);
    const float power = ptx::exp2(gates.log2_decay[t] - earlier(e));
    return s <= t ? power : 0.f;
  });
  return Config::kNormalize ? scale_columns(decay, shared.key_scale.for_block(j)) : decay;
}

template <class Config>
DEVICE void prepare_chunk(Shared& shared, int chunk, int warp) {
  using Element = typename Config::Element;
  const int thread = threadIdx.x % kWarpgroup, other_block = rank() ^ 1;
  Stage& stage = shared.stage(chunk);
  Gates& gates = shared.gates_of(chunk);
  Factors& factors = shared.factors_of(chunk);
  ptx::Mbarrier& prepared = shared.prepared[chunk];

  shared.keys_loaded.wait(chunk);
  Accumulator key_key[4], query_key[4];
  common::start_product_nt<Element>(key_key, stage.k, stage.k);
  common::start_product_nt<Element>(query_key, stage.q, stage.k);

  if constexpr (Config::kNormalize) {
    compute_norms<Element>(shared, stage, thread);
    sync_preparing_warps();
  }
  Accumulator decay[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) decay[j] = decay_block<Config>(shared, gates, warp, j);
  float key_weight[2], query_weight[2];
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int t = 16 * warp + fragment_row(2 * slot);
    key_weight[slot] = -gates.beta[t] * scale_of<Config>(shared.key_scale, t);
    query_weight[slot] = scale_of<Config>(shared.query_scale, t);
  }
  compute_factors<Config>(factors, shared, gates, thread);
  ptx::pin(decay);
  ptx::wgmma_wait<0>();
  ptx::pin(key_key);
  ptx::pin(query_key);

  const auto weigh = [&](const Accumulator& products, int j, const float (&row_weight)[2]) {
    return make_block([&](int e) {
      return products.value[e] * decay[j].value[e] * row_weight[common::row_slot(e)];
    });
  };
  Accumulator diagonal = {};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const Accumulator minus_a = weigh(key_key[j], j, key_weight);
    if (j < warp) shared.triangle.store(warp, j, minus_a);
    if (j == warp) diagonal = minus_a;
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    stage.p.store(warp, j, round_block<Element>(weigh(query_key[j], j, query_weight)));
  }
  diagonal = invert_diagonal_block(diagonal);
  shared.triangle.store(warp, warp, diagonal);

  // P travels while M is being solved.
  ptx::fence_async_proxy();
  sync_preparing_warps();
  if (thread == 0) {
    ptx::arrive_expecting_at(other_block, prepared, 2 * sizeof(Tile) + sizeof(Factors));
    ptx::mirror_to(other_block, &stage.p, sizeof(Tile), prepared);
    ptx::mirror_to(other_block, &factors, sizeof(Factors), prepared);
  }
  __syncwarp();

  Accumulator inverse[4];
  solve_block_row(inverse, diagonal, shared.triangle, warp);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    stage.m.store(warp, j,
                  round_block<Element>(scale_columns(inverse[j], gates.beta.for_block(j))));
  }
  ptx::fence_async_proxy();
  ptx::arrive(prepared);
  sync_preparing_warps();
  if (thread == 0) ptx::mirror_to(other_block, &stage.m, sizeof(Tile), prepared);
  __syncwarp();
}

template <class Config>
DEVICE void prepare(const Job<Config>& job, Shared& shared, int warp) {
  const int chunks = chunk_count(job);
  for (int chunk = rank(); chunk < chunks; chunk += kBlocks) {
    prepare_chunk<Config>(shared, chunk, warp);
  }
}

}  // namespace gdn::hopper
