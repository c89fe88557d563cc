// The whole layer for a few tokens a row, on a pool with a log (log.cuh), in one launch. The new
// tokens join the log, and for u = k or q of one of them, with the sums over the tokens up to it:
//
//     u S = factor e^(sum of g) (u S0) + sum_j e^(sum of g after j) (u . k_j) delta_j
//
// So one read of S0 serves every token. A block takes one head of one row, in four phases with a
// barrier after each but the last:
//
//  1. A thread convolves its column of v and some channels of q and k. The value heads of a key
//  head
//     repeat the latter, and the first of them records the inputs.
//  2. A warp normalises each q and k.
//  3. A warp finds each one's terms (u . k_j), and all warps stream S0.
//  4. A thread solves its column for delta and o, token by token. The norm has one more barrier.
//
// All arithmetic is float32, and its order depends only on the head sizes and the slot's own past.
#pragma once

#include "gdn/layer/activation.cuh"
#include "gdn/layer/gates.cuh"
#include "gdn/pool/log.cuh"

namespace gdn::log_step {

using namespace logged;

template <class Config>
struct Call {
  View<const typename Config::Element, 3> x;  // [row, token, channel]
  View<const typename Config::A, 3> a;        // [row, token, head]
  View<const typename Config::B, 3> b;
  View<const typename Config::Element, 4> z;  // [row, token, head, channel]
  View<typename Config::Element, 4> out;
  View<const typename Config::Weight, 2> weight;  // [channel, tap]
  common::AnyFloats bias, gamma;                  // the bias may be null
  gates::Weights gates;
  Pool<typename Config::State> pool;
  Slots slots;
  int tokens;      // at most Config::kTokens
  int prefetches;  // set where L2 has room for all of the call's states
  int silu;
  float eps;
};

template <class Config>
struct StepShared {
  static constexpr int kTokens = Config::kTokens;
  Shared<Config> log;
  float queries[kTokens][Shape<Config>::kRows];
  float terms[kTokens][kLogTokens][2];  // the factors of delta_j, for k and for q
  float decays[8], beta[8];             // by token; `decays` is that of S0
  float squares[kTokens][8];            // by warp
};

// One channel of the convolution. Its loads are issued when it is made.
template <class Config>
struct Channel {
  static constexpr int kTaps = Config::kTaps, kTokens = Config::kTokens;
  static constexpr int kRing = kTaps - 1 + kMostStepTokens;
  float weights[kTaps], bias, inputs[kTaps - 1 + kTokens];
  View<float, 1> ring;

  DEVICE void load(const Call<Config>& call, int row, i64 slot, int end, int channel) {
    ring = call.pool.history[slot].head(channel);
#pragma unroll
    for (int j = 0; j < kTaps - 1; ++j) inputs[j] = ring[wrapped(end + kMostStepTokens + j, kRing)];
#pragma unroll
    for (int t = 0; t < kTokens; ++t)
      inputs[kTaps - 1 + t] = widen(call.x[row][min(t, call.tokens - 1)][channel]);
#pragma unroll
    for (int j = 0; j < kTaps; ++j) weights[j] = widen(call.weight[channel][j]);
    bias = call.bias.data ? call.bias.load(channel) : 0.f;
  }

  DEVICE float output(int t) const {
    float sum = bias;
#pragma unroll
    for (int j = 0; j < kTaps; ++j) sum = fmaf(weights[j], inputs[t + j], sum);
    return activation<true>(sum);
  }

  DEVICE void record(bool condition, int end, int t) const {
    ring.store_if(condition, wrapped(end + t, kRing), inputs[kTaps - 1 + t]);
  }
};

template <class Config>
struct Job : Shape<Config> {
  using S = Shape<Config>;
  static constexpr int kTokens = Config::kTokens;

  const Call<Config>& call;
  StepShared<Config>& shared = ptx::shared_memory<StepShared<Config>>();
  const int row, head, tokens = call.tokens;
  const i64 index;
  const Slot<Config> slot{call.pool, index, head};
  Position position = slot.head.position;
  float factor = slot.factor();
  float v[kTokens], by_key[kTokens], by_query[kTokens];  // of the thread's column

  DEVICE Job(const Call<Config>& call, int row, int head, i64 index)
      : call(call), row(row), head(head), index(index) {}

  DEVICE static bool has_column() {
    return S::kColumns == Config::kValueSize || S::column() < Config::kValueSize;
  }
  DEVICE static int clamped_column() { return min(S::column(), Config::kValueSize - 1); }

  // Whether this block writes what the value heads of its key head share.
  DEVICE bool is_first_of_group() const {
    const auto& pool = call.pool;
    return pool.cyclic_heads ? head < pool.key_heads
                             : head % (pool.value_heads / pool.key_heads) == 0;
  }

  DEVICE void make_room() {
    slot.fetch_log(shared.log, position);
    if (position.length + tokens <= kLogTokens) return;
    slot.wait_for_log();
    factor = slot.fold(shared.log, position.length, factor);
    position.first_key = wrapped(position.first_key + position.length, kKeyRing);
    position.length = 0;
    __syncthreads();
  }

  DEVICE void convolve_and_gate() {
    constexpr int kEach = common::ceil_div(S::kRows, S::kThreads), kSize = Config::kKeySize;
    const int key_channels = call.pool.key_heads * kSize, end = position.history_end;
    const bool records = is_first_of_group();
    const int own_token = min(int(threadIdx.x), tokens - 1);
    const auto a = call.a[row][own_token][head];
    const auto b = call.b[row][own_token][head];
    Channel<Config> value, query, key;
    value.load(call, row, index, end,
               2 * key_channels + head * Config::kValueSize + clamped_column());
#pragma unroll(kEach <= 2 ? kEach : 1)
    for (int i = 0; i < kEach; ++i) {
      const int r = i * S::kThreads + threadIdx.x;
      if (kEach * S::kThreads > S::kRows && r >= S::kRows) break;
      const int channel = key_head_of(call.pool, head) * kSize + min(r, kSize - 1);
      query.load(call, row, index, end, channel);
      key.load(call, row, index, end, key_channels + channel);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t >= tokens) break;
        shared.queries[t][r] = r < kSize ? query.output(t) : 0.f;
        shared.log.keys[position.length + t][r] = r < kSize ? key.output(t) : 0.f;
        query.record(records && r < kSize, end, t);
        key.record(records && r < kSize, end, t);
      }
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      v[t] = has_column() ? value.output(t) : 0.f;
      value.record(has_column() && t < tokens, end, t);
    }
    if (threadIdx.x >= tokens) return;
    const float g = gates::Decay::of(call.gates, head)(widen(a));
    slot.head.g[position.length + own_token] = shared.log.g[position.length + own_token] = g;
    shared.beta[own_token] = call.gates.beta(widen(b));
  }

  // Calls visit(token, whether it is q, its row) in the warp that takes each k and q.
  template <class Visit>
  DEVICE void each_vector(Visit visit) const {
#pragma unroll 1
    for (int u = common::warp(); u < 2 * tokens; u += S::kWarps)
      visit(u / 2, u % 2, u % 2 ? shared.queries[u / 2] : shared.log.keys[position.length + u / 2]);
  }

  DEVICE void normalize() const {
    const bool records = is_first_of_group();
    each_vector([&](int t, int is_query, float* u) {
      float squares = 0.f;
#pragma unroll
      for (int r = lane(); r < S::kRows; r += 32) squares = fmaf(u[r], u[r], squares);
      const float scale = inverse_norm(common::sum_lanes(squares));
      const int place = wrapped(position.first_key + position.length + t, kKeyRing);
#pragma unroll
      for (int r = lane(); r < S::kRows; r += 32) {
        u[r] *= scale;
        if (records && !is_query) slot.keys[place * S::kRows + r] = u[r];
      }
    });
  }

  // The terms of entries after the token are garbage, and are never read.
  DEVICE void find_terms() const {
    each_vector([&](int t, int is_query, const float* u) {
      float dots[kLogTokens] = {};
      for (int r = 4 * lane(); r < S::kRows; r += 4 * 32) {
        const Quad own = reinterpret_cast<const Quad&>(u[r]);
#pragma unroll
        for (int i = 0; i < kLogTokens; ++i) {
          const Quad key = reinterpret_cast<const Quad&>(shared.log.keys[kLogTokens - 1 - i][r]);
#pragma unroll
          for (int e = 0; e < 4; ++e) dots[i] = fmaf(own.at[e], key.at[e], dots[i]);
        }
      }
      const float dot = common::sum_lanes_scattered<32>(dots);
      const Decays decays(shared.log.g, position.length + t + 1);
      if (lane() < kLogTokens)
        shared.terms[t][Decays::entry_of_lane()][is_query] = dot * decays.since;
      if (lane() == 0 && is_query) shared.decays[t] = factor * decays.all;
    });
  }

  DEVICE void read_state() {
    constexpr int kInFlight = Config::kInFlight;  // rows whose loads are issued together
    float sums[2 * kTokens][4] = {};
#pragma unroll 1
    for (int base = 0; base < S::kRows; base += 4 * kInFlight) {
      typename Slot<Config>::StateQuad quads[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) quads[i] = slot.quad(S::row(base, i));
#pragma unroll
      for (int n = 0; n < kInFlight / 4 * 2 * kTokens; ++n) {
        const int i = n / (2 * kTokens) * 4, u = n % (2 * kTokens), t = min(u / 2, tokens - 1);
        const float* vector = u % 2 ? shared.queries[t] : shared.log.keys[position.length + t];
        const Quad weights = reinterpret_cast<const Quad&>(vector[S::row(base, i)]);
#pragma unroll
        for (int e = 0; e < 16; ++e)
          sums[u][e % 4] = fmaf(weights.at[e / 4], quads[i + e / 4][e % 4], sums[u][e % 4]);
      }
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      by_key[t] = common::sum_lanes_scattered<32, 4, 8>(sums[2 * t]);
      by_query[t] = common::sum_lanes_scattered<32, 4, 8>(sums[2 * t + 1]);
    }
  }

  // Logs a token's delta, and returns its o.
  DEVICE float solve(int t) const {
    const int own = position.length + t, column = S::column();
    float recalled = shared.decays[t] * by_key[t], o = shared.decays[t] * by_query[t];
#pragma unroll 4
    for (int j = 0; j < own; ++j) {
      const float delta = shared.log.deltas[j][column];
      recalled = fmaf(shared.terms[t][j][0], delta, recalled);
      o = fmaf(shared.terms[t][j][1], delta, o);
    }
    const float delta = shared.beta[t] * (v[t] - recalled);
    slot.deltas[own * S::kColumns + column] = shared.log.deltas[own][column] = delta;
    return fmaf(shared.terms[t][own][1], delta, o) * rsqrtf(float(Config::kKeySize));
  }

  DEVICE void run() {
    make_room();
    convolve_and_gate();
    slot.wait_for_log();
    normalize();
    __syncthreads();
    typename Config::Element z[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t)
      z[t] = call.z[row][min(t, tokens - 1)][head][clamped_column()];
    const float gamma = call.gamma.load(clamped_column());
    find_terms();
    read_state();
    __syncthreads();
    float o[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= tokens) break;
      o[t] = solve(t);
      const float squares = common::sum_lanes(o[t] * o[t]);
      if (lane() == 0) shared.squares[t][threadIdx.x / 32] = squares;
    }
    __syncthreads();
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (t >= tokens) break;
      float squares = 0.f;
#pragma unroll
      for (int warp = 0; warp < S::kWarps; ++warp) squares += shared.squares[t][warp];
      const float inverse_rms = rsqrtf(squares * (1.f / Config::kValueSize) + call.eps);
      const float gate = activation<false>(widen(z[t])) * (call.silu ? widen(z[t]) : 1.f);
      call.out[row][t][head].store_if(has_column(), clamped_column(),
                                      gamma * (o[t] * inverse_rms * gate));
    }
    if (threadIdx.x > 0) return;
    const int history_end = wrapped(position.history_end + tokens, Channel<Config>::kRing);
    slot.head.position = {history_end, position.first_key, position.length + tokens, tokens};
    slot.head.factor = factor;
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using S = Shape<Config>;
  const int row = blockIdx.x / call.pool.value_heads, head = blockIdx.x % call.pool.value_heads;
  if (call.prefetches && threadIdx.x == 0) {
    constexpr int kBytes = sizeof(typename Config::State) * S::kRows * S::kColumns;
    if (const i64 guess = call.slots.guess(row); guess >= 0) {
      ptx::prefetch_to_l2(&call.pool.heads[guess][head], sizeof(Head));
      ptx::prefetch_to_l2(call.pool.states[guess][head].data, kBytes);
    }
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const i64 index = call.slots.load(row, 0, row);
  if (index >= 0) return Job<Config>(call, row, head, index).run();
  // A row without a slot is padding.
  for (int t = 0; t < call.tokens; ++t)
    call.out[row][t][head].store_if(threadIdx.x < Config::kValueSize, threadIdx.x, 0.f);
}

}  // namespace gdn::log_step
