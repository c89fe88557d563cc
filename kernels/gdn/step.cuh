// Decoding: a few tokens of call.cuh's token loop for each row of a batch, on a pool of states.
// With S the state before the token,
//
//     delta = beta (v - e^g k S)          o = scale (e^g q S + (q.k) delta)
//
// so k S and q S are summed over the rows together, in a single reduction.
//
// A block holds a slab of one head's columns in registers, as 4 x 4 tiles, so that the state is
// read and written in quads whichever of its axes is dense. The output's norm (kGated) needs all of
// a head's columns, so with it one block takes every slab in turn.
//
// All threads meet at two barriers a token. Before the first, each leaves its partial sums in
// shared memory. Between the two, one thread for each column adds them up, applies the norms of q
// and k, and computes delta and o. After the second, each thread updates its patch of the state.
//
// All arithmetic is float32, and its order depends only on the head sizes. The state is rounded to
// the pool's type only when it is stored.
#pragma once

#include "common/packed.cuh"
#include "gdn/call.cuh"
#include "gdn/layer/gates.cuh"
#include "gdn/layer/norm_gate.cuh"
#include "gdn/slots.cuh"
#include "ptx/shared.cuh"

namespace gdn::step {

using common::ceil_div;
using common::Quad;

constexpr int kRowThreads = 16;
constexpr int kRawFloats = 2048;

template <class Config>
struct Call {
  View<const typename Config::Element, 4> q, k, v, z;  // [batch, token, head, channel]
  View<const typename Config::Gate, 3> g;              // [batch, token, head]
  View<const typename Config::Beta, 3> beta;
  View<typename Config::Element, 4> out;
  View<typename Config::State, 4> pool;  // [slot, head, key, value]
  View<float, 4> raw;                    // o before its norm; null if it fits shared memory
  Slots slots, write_slots;
  gates::Weights logits;  // null if g and beta are gates already
  common::AnyFloats gamma;
  int tokens, key_heads, value_heads, cyclic_heads, writes_every_token;
  int prefetching_blocks;  // zero unless the pool's lines are whole, aligned vectors
  float scale, eps;
};

template <class Config>
struct Shape {
  static constexpr int kColumnThreads = Config::kColumnThreads;
  static constexpr int kThreads = kRowThreads * kColumnThreads;
  static constexpr int kRowQuads = ceil_div(Config::kKeySize, 4 * kRowThreads);
  static constexpr int kColumnQuads = Config::kColumnQuads;
  static constexpr int kSlab = 4 * kColumnQuads * kColumnThreads;
  static constexpr int kSlabs = ceil_div(Config::kValueSize, kSlab);

  // Consecutive threads lie along the pool's dense axis, so that their accesses coalesce.
  DEVICE static int row_thread() {
    return Config::kKeysDense ? threadIdx.x % kRowThreads : threadIdx.x / kColumnThreads;
  }
  DEVICE static int column_thread() {
    return Config::kKeysDense ? threadIdx.x / kRowThreads : threadIdx.x % kColumnThreads;
  }
  DEVICE static int first_row(int quad) { return 4 * (quad * kRowThreads + row_thread()); }
  DEVICE static int column_quad(int quad) { return quad * kColumnThreads + column_thread(); }
};

template <class Config>
struct Shared {
  static constexpr int kQuads = Shape<Config>::kSlab / 4;
  struct Sums {
    Quad by_key[kQuads], by_query[kQuads];
    Quad dots;  // q.k, k.k, q.q; it also makes the pitch an odd number of quads
  } sums[kRowThreads];
  Quad delta[kQuads];
  float decay;
  alignas(16) float raw[Config::kGated ? kRawFloats : 4];
};

// A token's inputs in their stored types. Widening them here would stall until the loads return.
template <class Config>
struct Token {
  using Rows = common::Packed<typename Config::Element, 4>;
  Rows q[Shape<Config>::kRowQuads], k[Shape<Config>::kRowQuads];
  typename Config::Element v;

  DEVICE Token(const Call<Config>& call, int batch, int t, int head, int key_head, int column) {
#pragma unroll
    for (int j = 0; j < Shape<Config>::kRowQuads; ++j) {
      const int first = Shape<Config>::first_row(j), size = Config::kKeySize;
      q[j] = Rows::template load<Config::kVectorizedKeys>(call.q[batch][t][key_head], first, size);
      k[j] = Rows::template load<Config::kVectorizedKeys>(call.k[batch][t][key_head], first, size);
    }
    v = call.v[batch][t][head][min(column, Config::kValueSize - 1)];
  }
};

// The gates of 32 tokens, one to a lane, so that their arithmetic is no part of each token's chain.
struct Gates {
  float decay, beta;

  DEVICE Gates of(int t) const {
    return {__shfl_sync(common::kAllLanes, decay, t % 32),
            __shfl_sync(common::kAllLanes, beta, t % 32)};
  }
};

// Their inputs, in their stored types.
template <class Config>
struct GateInputs {
  typename Config::Gate g;
  typename Config::Beta beta;
  gates::Decay::Fetched weights;

  DEVICE GateInputs(const Call<Config>& call, int batch, int first, int head) {
    const int t = min(first + lane(), call.tokens - 1);
    g = call.g[batch][t][head];
    beta = call.beta[batch][t][head];
    if constexpr (Config::kLogits) weights = gates::Decay::fetch(call.logits, head);
  }

  DEVICE Gates evaluated(const Call<Config>& call) const {
    if constexpr (!Config::kLogits) return {expf(widen(g)), widen(beta)};
    return {expf(gates::Decay::of(call.logits, weights)(widen(g))), call.logits.beta(widen(beta))};
  }
};

// A thread's tiles of the state.
template <class Config>
class Patch : Shape<Config> {
  using S = Shape<Config>;
  static constexpr int kRows = 4 * S::kRowQuads, kColumns = 4 * S::kColumnQuads;

  const int first_column;
  float state[kRows][kColumns] = {};

 public:
  DEVICE Patch(View<typename Config::State, 2> matrix, int first_column)
      : first_column(first_column) {
    each_quad(matrix, [](auto line, int first, int size, auto element) {
      const Quad quad = common::load_quad(line, first, size);
#pragma unroll
      for (int i = 0; i < 4; ++i) element(i) = quad.at[i];
    });
  }

  DEVICE void store(View<typename Config::State, 2> matrix) {
    each_quad(matrix, [](auto line, int first, int size, auto element) {
      common::store_rounded(line, first, size, {element(0), element(1), element(2), element(3)});
    });
  }

  // Leaves the thread's partial sums of k S, q S and the dot products in shared memory.
  DEVICE void read(const Token<Config>& token, Shared<Config>& shared) const {
    Quad by_key[S::kColumnQuads] = {}, by_query[S::kColumnQuads] = {}, dots = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float q = token.q[r / 4][r % 4], k = token.k[r / 4][r % 4];
      dots = {fmaf(q, k, dots.at[0]), fmaf(k, k, dots.at[1]), fmaf(q, q, dots.at[2])};
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        by_key[c / 4].at[c % 4] = fmaf(k, state[r][c], by_key[c / 4].at[c % 4]);
        by_query[c / 4].at[c % 4] = fmaf(q, state[r][c], by_query[c / 4].at[c % 4]);
      }
    }
    auto& sums = shared.sums[S::row_thread()];
#pragma unroll
    for (int j = 0; j < S::kColumnQuads; ++j) {
      sums.by_key[S::column_quad(j)] = by_key[j];
      sums.by_query[S::column_quad(j)] = by_query[j];
    }
    if (S::column_thread() == 0) sums.dots = dots;
  }

  // S = e^g S + k (x) delta
  DEVICE void write(const Token<Config>& token, const Shared<Config>& shared) {
#pragma unroll
    for (int j = 0; j < S::kColumnQuads; ++j) {
      const Quad delta = shared.delta[S::column_quad(j)];
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        const int r = i / 4;
        float& x = state[r][4 * j + i % 4];
        x = fmaf(token.k[r / 4][r % 4], delta.at[i % 4], x * shared.decay);
      }
    }
  }

 private:
  // Calls visit(line, first, line's size, element) for each quad inside the state. A line is a row
  // or a column, whichever is dense, and element(i) is the patch's float& for line[first + i].
  template <class Visit>
  DEVICE void each_quad(View<typename Config::State, 2> matrix, Visit visit) {
    constexpr bool kByKeys = Config::kKeysDense;
    constexpr int kLines = kByKeys ? kColumns : kRows, kQuads = (kByKeys ? kRows : kColumns) / 4;
    constexpr int kLineThreads = kByKeys ? S::kColumnThreads : kRowThreads;
    const auto row = [&](int r) { return S::first_row(r / 4) + r % 4; };
    const auto column = [&](int c) { return first_column + 4 * S::column_quad(c / 4) + c % 4; };
    auto line = kByKeys ? matrix.head(column(0)) : matrix[row(0)];
#pragma unroll
    for (int n = 0; n < kLines; ++n) {
#pragma unroll
      for (int j = 0; j < kQuads; ++j) {
        const int r = kByKeys ? 4 * j : n, c = kByKeys ? n : 4 * j;
        if (kRows * kRowThreads > Config::kKeySize && row(r) >= Config::kKeySize) continue;
        if (S::kSlabs * S::kSlab > Config::kValueSize && column(c) >= Config::kValueSize) continue;
        visit(common::quads_of<Config::kVectorizedPool>(line), kByKeys ? row(r) : column(c),
              kByKeys ? Config::kKeySize : Config::kValueSize,
              [&](int i) -> float& { return kByKeys ? state[r + i][c] : state[r][c + i]; });
      }
      ptx::walk(line.data, (n % 4 < 3 ? 1 : 4 * kLineThreads - 3) * matrix.stride[kByKeys]);
    }
  }
};

// Adds up the partial sums of the thread's column, leaves its delta in shared memory, and returns
// its output before `scale`.
template <class Config>
DEVICE float finish_column(Shared<Config>& shared, float v, Gates gates) {
  const auto [decay, beta] = gates;
  const int c = threadIdx.x;
  float by_key = 0.f, by_query = 0.f, dots[3] = {};
#pragma unroll 8
  for (const auto& sums : shared.sums) {
    by_key += sums.by_key[c / 4].at[c % 4];
    by_query += sums.by_query[c / 4].at[c % 4];
    const Quad partial_dots = sums.dots;
#pragma unroll
    for (int i = 0; i < 3; ++i) dots[i] += partial_dots.at[i];
  }
  const float key_scale = Config::kNormalize ? inverse_norm(dots[1]) : 1.f;
  const float delta = beta * key_scale * fmaf(-decay * key_scale, by_key, v);
  shared.delta[c / 4].at[c % 4] = delta;
  if (c == 0) shared.decay = decay;
  return fmaf(dots[0], delta, decay * by_query) *
         (Config::kNormalize ? inverse_norm(dots[2]) : 1.f);
}

template <class Config>
struct Job {
  using S = Shape<Config>;
  static constexpr int kBlocksAcross = Config::kGated ? 1 : S::kSlabs;

  const Call<Config>& call;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  const int first_column = blockIdx.x % kBlocksAcross * S::kSlab;
  const int end_column = Config::kGated ? Config::kValueSize : first_column + S::kSlab;
  const int head = blockIdx.x / kBlocksAcross % call.value_heads;
  const int batch = blockIdx.x / kBlocksAcross / call.value_heads;
  const int key_head = key_head_of(call, head);

  DEVICE View<float, 2> raw() const {
    if (call.raw.data) return call.raw[batch].head(head);
    return {shared.raw, {16 * ceil_div(Config::kValueSize, 4), 4}};
  }

  DEVICE void decode_slab(i64 slot, int first) const {
    const int column = first + threadIdx.x, last = call.tokens - 1;
    const auto fetch = [&](int t) { return Token<Config>(call, batch, t, head, key_head, column); };
    Token<Config> token = fetch(0);
    const GateInputs<Config> inputs(call, batch, 0, head);
    Patch<Config> patch(call.pool[slot][head], first);
    const bool has_column = threadIdx.x < S::kSlab;  // the same in a whole warp
    Gates gates = has_column ? inputs.evaluated(call) : Gates{};
    for (int t = 0; t <= last; ++t) {
      const i64 target = call.write_slots.load(batch, t, slot);
      if (t > 0 && t % 32 == 0) gates = GateInputs<Config>(call, batch, t, head).evaluated(call);
      patch.read(token, shared);
      __syncthreads();
      if (has_column) {
        const float o = finish_column(shared, widen(token.v), gates.of(t)) * call.scale;
        if (column < Config::kValueSize) {
          if constexpr (Config::kGated) raw()[t][column] = o;
          if constexpr (!Config::kGated) call.out[batch][t][head].store_if(true, column, o);
        }
      }
      __syncthreads();
      patch.write(token, shared);
      if (t < last) token = fetch(t + 1);
      if (target >= 0 && (t == last || call.writes_every_token))
        patch.store(call.pool[target][head]);
    }
  }

  // Prefetches the block's part of the state into L2.
  DEVICE void prefetch() const {
    constexpr int kBytes = sizeof(typename Config::State);
    const int columns = min(end_column, +Config::kValueSize) - first_column;
    const i64 slot = call.slots.guess(batch);
    if (slot < 0) return;
    const auto matrix = call.pool[slot][head];
    for (int n = threadIdx.x; n < (Config::kKeysDense ? columns : Config::kKeySize);
         n += S::kThreads) {
      if constexpr (Config::kKeysDense) {
        ptx::prefetch_to_l2(&matrix[0][first_column + n], kBytes * Config::kKeySize);
      } else {
        ptx::prefetch_to_l2(&matrix[n][first_column], kBytes * columns);
      }
    }
  }

  // Each warp takes one token at a time.
  DEVICE void norm_and_gate() const {
    using Share = RowShare<Config::kValueSize, 32, false>;
    const Share share;
    for (int t = common::warp(); t < call.tokens; t += S::kThreads / 32) {
      typename Share::Floats y, gamma;
      const auto z = share.load(call.z[batch][t][head]);
#pragma unroll
      for (int i = 0; i < Share::kCount; ++i) {
        y[i] = raw()[t].load_padded(share.channel(i), Config::kValueSize);
        gamma[i] = call.gamma.load(share.clamped(i));
      }
      norm_gate::finish_row<Config::kValueSize, Config::kSilu>(y, z, gamma, call.eps);
      share.store(call.out[batch][t][head], y);
    }
  }

  // For a padding row, which has no slot.
  DEVICE void zero_output() const {
    for (int t = 0; t < call.tokens; ++t) {
      for (int c = first_column + threadIdx.x; c < end_column; c += S::kThreads) {
        call.out[batch][t][head].store_if(c < Config::kValueSize, c, 0.f);
      }
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const Job<Config> job{call};
  // The prefetch overlaps the previous kernel (PDL).
  if (int(blockIdx.x) < call.prefetching_blocks) job.prefetch();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const i64 slot = call.slots.load(job.batch, 0, job.batch);
  if (slot < 0) return job.zero_output();
#pragma unroll 1
  for (int first = job.first_column; first < job.end_column; first += Shape<Config>::kSlab) {
    if (call.tokens > 0) {
      job.decode_slab(slot, first);
    } else if (const i64 target = call.write_slots.load(job.batch, 0, slot); target >= 0) {
      Patch<Config>(call.pool[slot][job.head], first).store(call.pool[target][job.head]);
    }
  }
  if constexpr (Config::kGated) job.norm_and_gate();
}

}  // namespace gdn::step
