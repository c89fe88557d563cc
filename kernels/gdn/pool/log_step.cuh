// The whole layer for a few tokens a row, on a pool with a log (log.cuh), in one launch. The new
// tokens join the log, and for u = k or q of one of them, with the sums over the tokens up to it:
//
//     u S = factor e^(sum of g) (u S0) + sum_j e^(sum of g after j) (u . k_j) delta_j
//
// So one read of S0 serves every token. A block takes one head of one row. It starts all of its
// loads as soon as it knows their addresses, and then has four phases with barriers between them:
//
//  1. A thread convolves its column of v and its channels of q and k. The value heads of a key head
//     repeat the latter, and the first of them records the inputs.
//  2. A warp normalises each token's q and k.
//  3. A warp finds each token's terms (u . k_j). Then all stream S0, and fold the log into it on
//     the way if the new tokens would not fit.
//  4. A thread solves its column for delta and o, token by token. The norm has one more barrier.
//
// A decay by channel goes into the sums over the rows, and takes one more phase before the third.
//
// All arithmetic is float32, and its order depends only on the head sizes and the slot's own past.
#pragma once

#include "gdn/pool/log_rows.cuh"
#include "gdn/pool/log_step_inputs.cuh"
#include "gdn/pool/log_stream.cuh"

namespace gdn::log_step {

// With kByChannel. Its kernel has no room for v, which stays in registers.
template <class Config>
struct RowDecays : RowFactors<Config> {
  float of_token[Config::kTokens][Shape<Config>::kRows];
};

template <class Config>
struct Values {
  float v[Config::kTokens][Shape<Config>::kThreads];  // waits here, to spare registers
};

// The stream's stages follow it.
template <class Config>
struct alignas(128) Shared {
  static constexpr int kTokens = Config::kTokens;
  typename Shape<Config>::Key logged_keys[kLogTokens], vectors[kTokens][2];  // k, then q
  alignas(16) float terms[kLogTokens][kTokens][2];  // the factors of delta_j, for k and for q
  float g[8], beta[8], decays[8];                   // by token; `decays` is that of S0
  alignas(16) float by_warp[kTokens][8];
  Choose<Config::kByChannel, RowDecays<Config>, Values<Config>> rest;
};

// The inputs of one token's gates.
template <class Config>
struct Logits {
  typename Config::A a;
  typename Config::B b;
  gates::Decay::Fetched weights;
};

template <class Config>
class Job : Shape<Config> {
  using S = Shape<Config>;
  static constexpr int kTokens = Config::kTokens, kKeySize = Config::kKeySize;

  const Call<Config>& call;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  const int tokens = kTokens <= 2 ? kTokens : call.tokens;
  const Slot<Config> slot;
  const Position position = slot.head.position;
  float factor = Config::kByChannel ? 1.f : slot.factor();
  // The entries of the log that stay in it: all, or none if it is folded.
  const bool folds = position.length + tokens > kLogTokens;
  const int kept = folds ? 0 : position.length;
  const int first_key = wrapped(position.first_key + position.length - kept, kKeyRing);

  DEVICE static bool has_column() {
    return S::kColumns == Config::kValueSize || S::column() < Config::kValueSize;
  }
  DEVICE static int clamped_column() { return has_column() ? S::column() : Config::kValueSize - 1; }
  DEVICE static int query_channel(int r) { return S::key_head() * kKeySize + min(r, kKeySize - 1); }

  // The last warp finds the gates, a token to a lane, since it has the least else to do.
  DEVICE static int gate_token() { return S::kThreads - 1 - threadIdx.x; }

  DEVICE Logits<Config> load_logits() const {
    if (gate_token() >= tokens) return {};
    if constexpr (Config::kByChannel) {
      return {{}, call.b[S::entry()][gate_token()][S::head()]};
    } else {
      return {call.a[S::entry()][gate_token()][S::head()],
              call.b[S::entry()][gate_token()][S::head()],
              gates::Decay::fetch(call.gates, S::head())};
    }
  }

  DEVICE void find_gates(const Logits<Config>& logits) const {
    if (gate_token() >= tokens) return;
    if constexpr (!Config::kByChannel)
      shared.g[gate_token()] = gates::Decay::of(call.gates, logits.weights)(widen(logits.a));
    shared.beta[gate_token()] = call.gates.beta(widen(logits.b));
  }

  // Decays the log's keys, and then logs the new gates, which may take the place of its own.
  DEVICE void find_row_decays(const Entries<Config>& log) const {
    shared.rest.decay(slot, log);
    S::each_row([&](int r) {
      const int channel = min(r, kKeySize - 1);
      typename Config::A a[kTokens];
      load_tokens(a, call.a[S::entry()].head(S::head()).head(channel), tokens);
      const auto gate_of = gates::Decay::of(call.gates, S::head(), channel);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        const float g = gate_of(widen(a[t]));
        shared.rest.of_token[t][r] = expf(g);
        if (is_given<kTokens>(t, tokens)) slot.record.rows[S::head()].g[kept + t][r] = g;
      }
    });
  }

  // The quad of a vector from row r on, times the same quad of `factors`.
  DEVICE static Quad times(Quad x, const float* factors, int r) {
    const Quad y = reinterpret_cast<const Quad&>(factors[r]);
    return {x.at[0] * y.at[0], x.at[1] * y.at[1], x.at[2] * y.at[2], x.at[3] * y.at[3]};
  }

  // Leaves a row of each token's k or q in shared memory.
  DEVICE void convolve(const Channel<Config>& channel, int is_query, int r) const {
    const bool is_real = S::kRows == kKeySize || r < kKeySize;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float output = channel.output(t);
      shared.vectors[t][is_query][r] = is_real ? output : 0.f;
    }
    if (S::is_first_of_group() && is_real) channel.record(slot, position, tokens);
  }

  // `query` and `key` are the thread's first channels. It has more if keys are wider than values.
  DEVICE void convolve_vectors(Channel<Config> query, Channel<Config> key) const {
#pragma unroll 1
    for (int first = 0; first < S::kRows; first += S::kThreads) {
      const int r = first + threadIdx.x;
      if (S::kRows % S::kThreads != 0 && r >= S::kRows) break;
      if (first > 0) {
        query = {call, query_channel(r)};
        key = {call, S::kKeyChannels + query_channel(r)};
        query.load_history(slot, position);
        key.load_history(slot, position);
      }
      convolve(key, 0, r);
      convolve(query, 1, r);
    }
  }

  // Calls visit(token, whether it is q, its row): a warp takes a token, and each half a vector.
  template <class Visit>
  DEVICE void each_vector(Visit visit) const {
#pragma unroll
    for (int first = 0; first < kTokens; first += S::kWarps) {
      if (const int t = first + threadIdx.x / 32; t < tokens)
        visit(t, lane() / 16, shared.vectors[t][lane() / 16]);
    }
  }

  DEVICE void normalize() const {
    each_vector([&](int t, int is_query, float* u) {
      constexpr int kCount = S::kRows / 16;
      float own[kCount], squares = 0.f;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        own[i] = u[16 * i + lane() % 16];
        squares = fmaf(own[i], own[i], squares);
      }
      const float scale = inverse_norm(common::sum_lanes<16>(squares));
      float* logged = slot.keys[wrapped(first_key + kept + t, kKeyRing)] + lane() % 16;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        u[16 * i + lane() % 16] = own[i] * scale;
        ptx::store_if(S::is_first_of_group() && !is_query, logged[16 * i], own[i] * scale);
      }
    });
  }

  // A lane takes an entry. The terms of entries after the token are garbage, and are never read.
  DEVICE void find_terms(const Entries<Config>& log) const {
    each_vector([&](int t, int is_query, const float* u) {
      const int j = entry_of_lane(), s = min(j - kept, t);
      const float* key = s < 0 ? shared.logged_keys[j] : shared.vectors[s][0];
      Quad dots = {};
#pragma unroll 8
      for (int r = 0; r < S::kRows; r += 4) {
        const Quad x = reinterpret_cast<const Quad&>(u[r]);
        Quad y = reinterpret_cast<const Quad&>(key[r]);
        if constexpr (Config::kByChannel) {
#pragma unroll 1
          for (int m = max(s + 1, 0); m <= t; ++m) y = times(y, shared.rest.of_token[m], r);
        }
#pragma unroll
        for (int e = 0; e < 4; ++e) dots.at[e] = fmaf(x.at[e], y.at[e], dots.at[e]);
      }
      const float dot = (dots.at[0] + dots.at[1]) + (dots.at[2] + dots.at[3]);
      if constexpr (Config::kByChannel) {
        shared.terms[j][t][is_query] = dot;
      } else {
        const Decays decays(s < 0 ? log.g : j <= kept + t ? shared.g[s] : 0.f);
        shared.terms[j][t][is_query] = dot * decays.of(j);
        if (lane() == 0) shared.decays[t] = decays.all;
      }
    });
  }

  // Finds k S0 and q S0 for each token, in the thread's column.
  DEVICE void read_state(Entries<Config>& log, const Stream<Config>& stream,
                         float (&found)[kTokens][2]) {
    typename Entries<Config>::Fold fold = {1.f, factor};
    if constexpr (Config::kByChannel) {
      if (folds) shared.rest.prepare_fold(slot, log, shared.by_warp[0]), __syncthreads();
    } else if (folds) {
      fold = log.prepare_fold(slot, factor, shared.by_warp[0]);
    }
    factor = fold.factor;
    float sums[2 * kTokens][4] = {};
#pragma unroll 1
    for (int band = 0; band < S::kBands; ++band) {
      Band quads;
      stream.take(quads, band);
      if (folds) {
        if constexpr (Config::kByChannel) scale_rows<Config>(quads, shared.rest.of_fold, band);
        if constexpr (!Config::kByChannel) scale(quads, fold.kept);
        log.add_to(quads, band);
        slot.store(quads, band);
      }
      if constexpr (Config::kByChannel) scale_rows<Config>(quads, shared.rest.of_state, band);
      Quad decay;
#pragma unroll
      for (int n = 0; n < kBandRows / 16 * 2 * kTokens; ++n) {
        const int i = n / (2 * kTokens) * 4, u = n % (2 * kTokens);
        const int r = S::row(band, i);
        Quad weights = reinterpret_cast<const Quad&>(shared.vectors[u / 2][u % 2][r]);
        if constexpr (Config::kByChannel) {
          if (u == 0) decay = {1.f, 1.f, 1.f, 1.f};
          if (u % 2 == 0) decay = times(decay, shared.rest.of_token[u / 2], r);
          weights = times(weights, decay.at, 0);
        }
#pragma unroll
        for (int e = 0; e < 16; ++e)
          sums[u][e % 4] = fmaf(weights.at[e / 4], quads[i + e / 4].at[e % 4], sums[u][e % 4]);
      }
    }
#pragma unroll
    for (int u = 0; u < 2 * kTokens; ++u)
      found[u / 2][u % 2] = common::sum_lanes_scattered<32, 4, 8>(sums[u]);
  }

  // Turns each token's k S0 and q S0 into k S and q S, and logs its delta on the way.
  DEVICE void solve(const Entries<Config>& log, const float (&values)[kTokens],
                    float (&found)[kTokens][2]) const {
    const auto add = [&](int j, float delta, int first_token) {
#pragma unroll
      for (int u = 2 * first_token; u < 2 * kTokens; ++u)
        found[u / 2][u % 2] = fmaf(shared.terms[j][u / 2][u % 2], delta, found[u / 2][u % 2]);
    };
#pragma unroll
    for (int u = 0; u < 2 * kTokens; ++u) {
      if constexpr (!Config::kByChannel) found[u / 2][u % 2] *= factor * shared.decays[u / 2];
    }
#pragma unroll
    for (int j = 0; j < kLogTokens - 1; ++j) {
      if (j >= kept) break;
      add(j, log.deltas[j], 0);
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      if (!is_given<kTokens>(t, tokens)) break;
      float v = values[t];
      if constexpr (!Config::kByChannel) v = shared.rest.v[t][threadIdx.x];
      const float delta = shared.beta[t] * (v - found[t][0]);
      slot.deltas[kept + t][S::column()] = delta;
      add(kept + t, delta, t);
    }
  }

  DEVICE void norm_and_gate(const float (&found)[kTokens][2],
                            const float (&output_gates)[kTokens]) const {
    float o[kTokens], squares[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      o[t] = found[t][1] * rsqrtf(float(kKeySize));
      squares[t] = o[t] * o[t];
    }
    const float of_warp = common::sum_lanes_scattered<32>(squares);
    if (lane() < kTokens) shared.by_warp[lane()][threadIdx.x / 32] = of_warp;
    __syncthreads();
    const auto out = call.out[S::entry()].head(S::head()).head(clamped_column());
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float sum = 0.f;
#pragma unroll
      for (int warp = 0; warp < S::kWarps; ++warp) sum += shared.by_warp[t][warp];
      const float inverse_rms = rsqrtf(sum * (1.f / Config::kValueSize) + call.eps);
      out.store_if(has_column() && is_given<kTokens>(t, tokens), t,
                   o[t] * inverse_rms * output_gates[t]);
    }
  }

  DEVICE void advance() const {
    if (!Config::kByChannel && gate_token() < tokens)
      slot.head.g[kept + gate_token()] = shared.g[gate_token()];
    if (threadIdx.x > 0) return;
    const int history_end = wrapped(position.history_end + tokens, S::kHistoryRing);
    slot.head.position = {history_end, first_key, kept + tokens, tokens};
    slot.head.factor = factor;
  }

 public:
  DEVICE Job(const Call<Config>& call, Record<Config>& record) : call(call), slot(record) {}

  DEVICE void run() {
    // Loads return in order, so those that are needed first go first. The warp's barriers keep the
    // compiler from reordering them.
    const Logits<Config> logits = load_logits();
    Channel<Config> query(call, query_channel(threadIdx.x));
    Channel<Config> key(call, S::kKeyChannels + query.index);
    Channel<Config> value(call,
                          2 * S::kKeyChannels + S::head() * Config::kValueSize + clamped_column());
    typename Config::Element z[kTokens];
    load_tokens(z, call.z[S::entry()].head(S::head()).head(clamped_column()), tokens);
    const auto gamma = call.gamma.fetch(clamped_column());
    __syncwarp();
    query.load_history(slot, position);
    key.load_history(slot, position);
    value.load_history(slot, position);
    Entries<Config> log(slot, position, shared.logged_keys);
    __syncwarp();
    const Stream<Config> stream(slot, &shared + 1);

    find_gates(logits);
    convolve_vectors(query, key);
    float values[kTokens], output_gates[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      values[t] = has_column() ? value.output(t) : 0.f;
      if constexpr (!Config::kByChannel) shared.rest.v[t][threadIdx.x] = values[t];
      const float gate = activation<false>(widen(z[t])) * (call.silu ? widen(z[t]) : 1.f);
      output_gates[t] = gamma.widened() * gate;
    }
    if (has_column()) value.record(slot, position, tokens);
    __syncthreads();

    normalize();
    ptx::wait_copies<Config::kStages>();  // for the log's keys
    __syncthreads();
    if constexpr (Config::kByChannel) {
      find_row_decays(log);
      __syncthreads();
    }

    float found[kTokens][2];
    find_terms(log);
    read_state(log, stream, found);
    __syncthreads();

    solve(log, values, found);
    norm_and_gate(found, output_gates);
    advance();
  }
};

// Prefetches into L2 the block's S0, and its share of the rest of the slot.
template <class Config>
DEVICE void prefetch(const Record<Config>& record) {
  constexpr int kRest = sizeof(record) - sizeof(record.states);
  constexpr int kShare = 16 * ceil_div(kRest, 16 * Config::kHeads);
  const int head = Shape<Config>::head(), first = min(head * kShare, kRest - kShare);
  ptx::prefetch_to_l2(reinterpret_cast<const char*>(&record.keys) + first, kShare);
  ptx::prefetch_to_l2(record.states[head], sizeof(record.states[head]));
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const int row = Shape<Config>::entry();
  if (int(blockIdx.x) < call.early_blocks && threadIdx.x == 0) {
    if (const i64 guess = call.slots.guess(row); guess >= 0) prefetch(call.pool[guess]);
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const i64 index = call.slots.load(row, 0, row);
  if (index >= 0) return Job<Config>(call, call.pool[index]).run();
  // A row without a slot is padding.
#pragma unroll 1
  for (int t = 0; t < call.tokens; ++t) {
    const auto out = call.out[row][t][Shape<Config>::head()];
    out.store_if(threadIdx.x < Config::kValueSize, threadIdx.x, 0.f);
  }
}

}  // namespace gdn::log_step
