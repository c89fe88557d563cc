// The first of the two float32 kernels. It writes the Keys and PreparedChunks of prepared.cuh,
// which also has the formulas. A block owns one chunk of one key head, and works in three steps
// with block barriers between them:
//
//     1. Each warp splits 16 rows of K or Q into limbs, for device memory and for shared memory.
//     2. The warpgroup computes K K^T and Q K^T.
//     3. Each warp computes M and P for one value head at a time; lane t holds token t's scalars.
//
// Blocks run from the last chunk to the first, so that the scan starts on what L2 still holds.
#pragma once

#include "gdn/sm90_fp32/prepared.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"

namespace gdn::sm90_fp32::prepare {

constexpr int kWarps = 4, kThreads = kWarpgroup;

// Inside this kernel, "highest" uses three limbs and so keeps all 24 bits, for two reasons. The
// inverse is a chain of products. And after a strong decay an output is a single q.k times a value,
// whose error the layer's norm magnifies where q.k is small.
template <class Config>
constexpr int kInternalLimbs = Config::kLimbs == 1 ? 1 : 3;

template <class Config>
struct Shared {
  Keys<kInternalLimbs<Config>> keys;
  Quad products[kWarps][2][2][32];  // K K^T above Q K^T: [block row, block column, half, lane]

  DEVICE void store_product(int i, int j, const Accumulator& x) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* first = x.value + 4 * half;
      products[i][j][half][lane()] = {first[0], first[1], first[2], first[3]};
    }
  }

  DEVICE Accumulator product(int i, int j) const {
    const Quad halves[2] = {products[i][j][0][lane()], products[i][j][1][lane()]};
    return make_block([&](int e) { return halves[e / 4].at[e % 4]; });
  }
};

// Splits the warp's 16 rows into limbs. Rows past the sequence's end become zeros.
template <class Config>
DEVICE void split_rows(Shared<Config>& shared, Keys<Config::kLimbs>& stored,
                       View<const float, 2> rows, int tokens, int warp) {
  using Pairs = common::Vector<u32, 2>;
  const int top = warp % 2 * 16;
  const float* address = rows[top].data + 4 * lane();
  Quad quads[16] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    ptx::walk(address, i ? rows.stride[0] : 0);
    if (i < tokens - top) ptx::load_once(quads[i].at, address);
  }
#pragma unroll
  for (int i = 0; i < 16; i += 2) {
    Accumulator two_rows = make_block([&](int e) { return quads[i + e / 4].at[e % 4]; });
    if constexpr (Config::kNormalize) {
      float squares[2] = {};
#pragma unroll
      for (int e = 0; e < 8; ++e) squares[e / 4] += two_rows.value[e] * two_rows.value[e];
      const float scales[2] = {inverse_norm(common::sum_lanes(squares[0])),
                               inverse_norm(common::sum_lanes(squares[1]))};
      two_rows = make_block([&](int e) { return two_rows.value[e] * scales[e / 4]; });
    }
    const auto split = Block<kInternalLimbs<Config>>::of(two_rows);
#pragma unroll
    for (int n = 0; n < 2 * kInternalLimbs<Config>; ++n) {
      const int p = n / 2, row = i + n % 2;
      const u32* pairs = split.limb[p].pair + n % 2 * 2;
      const auto store = [&](auto& keys) {
        Tile::Vector* vector = &keys.limb[p][lane() / 16].vector(row, lane() % 16 / 2);
        reinterpret_cast<Pairs*>(vector + Tile::row_step(warp))[lane() % 2] = {pairs[0], pairs[1]};
      };
      store(shared.keys);
      if (p < Config::kLimbs) store(stored);
    }
  }
}

// Computes [K; Q] K^T from the pairs of limbs that matter. The smallest are added first, since
// tensor cores truncate each sum.
template <class Config>
DEVICE void multiply_keys(Shared<Config>& shared, int warp) {
  constexpr int kLimbs = kInternalLimbs<Config>;
  Accumulator sum[4] = {};
  ptx::pin(sum);
  ptx::wgmma_fence();
#pragma unroll
  for (int order = kLimbs - 1; order >= 0; --order) {
#pragma unroll
    for (int n = 0; n < 8 * (order + 1); ++n) {
      const int p = n / 8, j = n % 8;
      ptx::wgmma_nt<Limb<kLimbs>, true>(sum, shared.keys.terms(p, j),
                                        shared.keys.terms(order - p, j));
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(sum);
  shared.store_product(warp, 0, sum[0]);
  shared.store_product(warp, 1, sum[1]);
}

// c in base 2, as the sum of two parts. The coarse parts are multiples of 2^-10, whose sums and
// differences are exact, so a reset takes no bits from the small gates after it.
struct LogDecay {
  float coarse, fine;

  DEVICE explicit LogDecay(float gate) {
    const float step = clamped_log2(gate), rounded = rintf(step * 1024.f) * (1.f / 1024.f);
    coarse = common::running_sum(rounded);
    fine = common::running_sum(step - rounded);
  }

  // e^c. The last token's value decays the state, so its error would add up from chunk to chunk;
  // hence float64.
  DEVICE float from_start() const { return exp2(double(coarse) + fine); }

  DEVICE float to_end() const {
    const auto to_last = [](float x) { return __shfl_sync(common::kAllLanes, x, kChunk - 1) - x; };
    return ptx::exp2(to_last(coarse) + to_last(fine));
  }

  // Block (i, j) of e^(c_t - c_s) for s <= t, and zero elsewhere.
  DEVICE Accumulator between(int i, int j) const {
    const ByRow later[2] = {{coarse, i}, {fine, i}};
    const common::ColumnValues earlier[2] = {by_column(coarse, j), by_column(fine, j)};
    return make_block([&](int e) {
      const float power = ptx::exp2((later[0](e) - earlier[0](e)) + (later[1](e) - earlier[1](e)));
      return j < i || fragment_column(e) <= fragment_row(e) ? power : 0.f;
    });
  }
};

// sum + left * right
template <int kLimbs>
DEVICE Accumulator times(const Accumulator& left, const Accumulator& right, Accumulator sum = {}) {
  return product(Block<kLimbs>::of(left), Block<kLimbs>::of(right).transposed(), sum);
}

// (I - n)^-1 by doubling, like invert_diagonal_block in chunk.cuh, but with kLimbs limbs per
// operand.
template <int kLimbs>
DEVICE Accumulator invert(const Accumulator& n) {
  const auto coupling = [&](int level) {
    return make_block([&](int e) { return couples(e, level) ? n.value[e] : 0.f; });
  };
  Accumulator x = make_block(
      [&](int e) { return fragment_row(e) == fragment_column(e) ? 1.f : coupling(0).value[e]; });
#pragma unroll
  for (int level = 1; level < 4; ++level) {
    x = times<kLimbs>(times<kLimbs>(x, coupling(level)), x, x);
  }
  return x;
}

template <class Config>
DEVICE void prepare_chunk(PreparedChunk<Config::kLimbs>& prepared, const Shared<Config>& shared,
                          float gate, float beta) {
  constexpr int kLimbs = kInternalLimbs<Config>;
  const LogDecay c(gate);
  prepared.from_start[lane()] = c.from_start();
  prepared.to_end[lane()] = c.to_end();

  Accumulator p[3], minus_a[3];
#pragma unroll
  for (int n = 0; n < 3; ++n) {
    const int i = n > 0, j = n / 2;
    const Accumulator decay = c.between(i, j);
    const Accumulator key_key = shared.product(i, j), query_key = shared.product(2 + i, j);
    const ByRow weight(-beta, i);
    p[n] = make_block([&](int e) { return query_key.value[e] * decay.value[e]; });
    minus_a[n] = make_block([&](int e) { return key_key.value[e] * decay.value[e] * weight(e); });
  }
  prepared.p.store(p);

  const Accumulator upper = invert<kLimbs>(minus_a[0]), lower = invert<kLimbs>(minus_a[2]);
  const Accumulator corner = times<kLimbs>(times<kLimbs>(lower, minus_a[1]), upper);
  const common::ColumnValues early_beta = by_column(beta, 0);
  prepared.m.store({scale_columns(upper, early_beta), scale_columns(corner, early_beta),
                    scale_columns(lower, by_column(beta, 1))});
}

template <class Config>
DEVICE void run(const Call<Config>& call, const PreparedChunks<Config::kLimbs>& prepared_chunks) {
  auto& shared = ptx::shared_memory<Shared<Config>>();
  ptx::allow_next_kernel();
  const u32 index = gridDim.x - 1 - blockIdx.x;
  const int key_head = index % call.key_heads, global_chunk = index / call.key_heads;
  const int group = call.value_heads / call.key_heads, warp = common::warp();
  const auto head = [&](int n) {
    return call.cyclic_heads ? key_head + n * call.key_heads : key_head * group + n;
  };
  Job<Config, kSize> job(call, prepared_chunks.chunk_index.sequence_at(call, global_chunk), head(0),
                         0);
  const int chunk = global_chunk - prepared_chunks.chunk_index.first_of(call, job.sequence);
  if (u32(chunk) >= u32(ceil_div(job.length, kChunk))) return;

  // A head's gates are loaded ahead, during the work that precedes their use. Past the sequence's
  // end they are zero.
  const int first = chunk * kChunk;
  const auto gates_of = [&](int n) {
    job.head = head(min(n, group - 1));
    return common::Vector<float, 2>{job.g().load_padded(first + lane(), job.length),
                                    job.beta().load_padded(first + lane(), job.length)};
  };
  auto gates = gates_of(warp);
  split_rows(shared, prepared_chunks.keys[index], (warp < 2 ? job.k() : job.q()).from(first),
             job.length - first, warp);
  ptx::fence_async_proxy();
  __syncthreads();
  multiply_keys(shared, warp);
  __syncthreads();
  for (int n = warp; n < group; n += kWarps) {
    const auto next_gates = gates_of(n + kWarps);
    prepare_chunk(prepared_chunks.data[i64(global_chunk) * call.value_heads + head(n)], shared,
                  gates.at[0], gates.at[1]);
    gates = next_gates;
  }
}

}  // namespace gdn::sm90_fp32::prepare
