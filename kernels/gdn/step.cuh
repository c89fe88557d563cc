// Decoding: a few tokens of call.cuh's token loop for each row of a batch, on a pool of states.
// With S the state before the token,
//
//     delta = beta (v - e^g k S)          o = scale (e^g q S + (q.k) delta)
//
// so k S and q S are summed over the rows together, in a single reduction. A decay by channel is
// applied to S first, and e^g above is then 1.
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

#include "gdn/layer/norm_gate.cuh"
#include "gdn/step/patch.cuh"
#include "ptx/shared.cuh"

namespace gdn::step {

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
  if (!Config::kByChannel && c == 0) shared.decay[0] = decay;
  return fmaf(dots[0], delta, decay * by_query) *
         (Config::kNormalize ? inverse_norm(dots[2]) : 1.f);
}

template <class Config>
struct Job {
  using S = Shape<Config>;
  static constexpr int kBlocksAcross = Config::kGated ? 1 : S::kSlabs;

  const Call<Config>& call;
  const u32 block;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  const int first_column = block % kBlocksAcross * S::kSlab;
  const int end_column = Config::kGated ? Config::kValueSize : first_column + S::kSlab;
  const int head = block / kBlocksAcross % call.value_heads;
  const int batch = block / kBlocksAcross / call.value_heads;
  const int key_head = key_head_of(call, head);

  DEVICE View<float, 2> raw() const {
    if (call.raw.data) return call.raw[batch].head(head);
    return {shared.raw, {16 * ceil_div(Config::kValueSize, 4), 4}};
  }

  DEVICE void decode_slab(i64 slot, int first) const {
    const int column = first + S::finished_column(), last = call.tokens - 1;
    const auto fetch = [&](int t) { return Token<Config>(call, batch, t, head, key_head, column); };
    Token<Config> token = fetch(0);
    const GateInputs<Config> inputs(call, batch, 0, head);
    RowGates<Config> row_gates(call, batch, 0, head);
    Patch<Config> patch(call.pool[slot][head], first);
    // The write slots of 32 tokens, one to a lane. If each token loaded its own, that load would
    // wait behind the previous token's stores.
    const auto load_targets = [&](int t) -> int {
      return call.write_slots.load(batch, min(t + lane(), last), slot);
    };
    int targets = load_targets(0);
    const bool has_column = threadIdx.x < S::kSlab;  // the same in a whole warp
    Gates gates = has_column ? inputs.evaluated(call) : Gates{};
    row_gates.publish(call, shared);
    if constexpr (Config::kByChannel) __syncthreads();
    for (int t = 0; t <= last; ++t) {
      if (t > 0 && t % 32 == 0) {
        gates = GateInputs<Config>(call, batch, t, head).evaluated(call);
        targets = load_targets(t);
      }
      if (t < last) row_gates = {call, batch, t + 1, head};
      if constexpr (Config::kByChannel) patch.decay_rows(shared);
      patch.read(token, shared);
      __syncthreads();
      if (t < last) row_gates.publish(call, shared);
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
      const i64 target = __shfl_sync(common::kAllLanes, targets, t % 32);
      if (target >= 0 && (t == last || call.writes_every_token))
        patch.store(call.pool[target][head]);
    }
  }

  // The blocks of a head prefetch equal shares of its state into L2.
  DEVICE void prefetch() const {
    constexpr int kBytes = sizeof(typename Config::State) * Config::kKeySize * Config::kValueSize;
    constexpr int kShare = kBytes / kBlocksAcross / 16 * 16;
    const i64 slot = call.slots.guess(batch);
    if (slot < 0 || kShare == 0) return;
    const char* state = (const char*)call.pool[slot][head].data;
    ptx::prefetch_to_l2(state + block % kBlocksAcross * kShare, kShare);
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
  const Job<Config> job{call, blockIdx.x};
  // The first thread prefetches for this block, which overlaps the previous kernel (PDL). The last
  // does for a later block that has no SM yet, so that reads go on while blocks compute and store.
  const bool looks_ahead = threadIdx.x == blockDim.x - 1;
  const u32 block = blockIdx.x + looks_ahead * call.lookahead;
  if (looks_ahead ? call.first_late_block <= block && block < gridDim.x
                  : threadIdx.x == 0 && block < call.early_blocks)
    Job<Config>{call, block}.prefetch();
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
