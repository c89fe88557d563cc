// The start of the layer: the convolution of conv_window.cuh, SiLU, and the L2 norm of each head of
// q and k. With kGates, the first blocks compute the layer's gates instead.
//
// Each sequence is cut into runs of kRun tokens, and a block takes some rows of one run. There is
// no shared memory and no barrier. Only a sequence's first run reads its history, so that run also
// writes the new one, and the two cannot race where they are one array.
//
// All arithmetic is float32, and is the same for a prompt as for single tokens.
#pragma once

#include "gdn/chunk_index.cuh"
#include "gdn/layer/conv_window.cuh"
#include "gdn/layer/gate_runs.cuh"
#include "gdn/slots.cuh"
#include "ptx/pdl.cuh"

namespace gdn::conv {

template <class Config>
struct Call {
  Inputs<Config> inputs;
  View<typename Config::Element, 3> out;
  View<typename Config::NewHistory, 3> new_history;  // null when unwanted
  Slots slots, write_slots;
  gate_runs::Forward<Config> gates;
  // The launch's runs of a sequence that has a batch row of its own. An empty one has one.
  int first_run, runs;
  int writes_every_token;
  // If set, the launch runs beside the previous one, and waits for it only before it ends.
  int concurrent;
};

template <class Config>
struct Job {
  static constexpr int kRun = Config::kRun;
  static_assert(kRun >= Config::kTaps - 1, "later runs must find all their inputs in x");

  const Call<Config>& call;
  Window<Config>& window;
  int index, begin, end;  // the sequence's index, and the run's tokens within it
  Sequence sequence;

  DEVICE Job(const Call<Config>& call, Window<Config>& window, int run)
      : call(call), window(window) {
    const Sequences& sequences = call.inputs.sequences;
    const ChunkIndex<kRun> packed{sequences.count};
    index = sequences.offsets ? packed.sequence_at(sequences, run) : run / call.runs;
    begin = kRun * (sequences.offsets ? run - packed.first_of(sequences, index)
                                      : call.first_run + run % call.runs);
    sequence = sequences[index];
    end = begin + min(kRun, sequence.length - begin);
  }

  // Packed sequences leave some indices of runs unused.
  DEVICE bool exists() const { return begin == 0 || (begin > 0 && begin < end); }

  // kNorm is `warp_normalized`.
  template <bool kNorm>
  DEVICE void convolve(i64 slot) const {
    constexpr int kInFlight = Config::kInFlight;  // tokens whose loads are issued together
    const auto rows = sequence.of(call.inputs.x);
    auto x = window.cursor(rows, begin);
    auto out = window.cursor(sequence.of(call.out), begin);
    typename Window<Config>::Token tokens[kInFlight];
    const auto fetch = [&](int left) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) tokens[i] = x.load(i < left);
    };
    // The first tokens come from furthest away, so their loads go first.
    fetch(end - begin);
    window.load_weights(call.inputs);
    window.start(call.inputs, slot, rows, begin);
    int left = end - begin;
#pragma unroll 1
    for (; left >= kInFlight; fetch(left -= kInFlight)) {
#pragma unroll
      for (const auto& token : tokens) take<kNorm>(token, out);
    }
#pragma unroll
    for (int i = 0; i < kInFlight - 1; ++i) {
      if (i >= left) break;
      take<kNorm>(tokens[i], out);
    }
  }

  DEVICE void write_history(i64 slot) const {
    const auto x = sequence.of(call.inputs.x);
    const auto store = [&](int row, int token) {
      const i64 target = call.write_slots.load(row, token, slot);
      if (target >= 0) window.store_history(call.new_history[target]);
    };
    const int next = call.writes_every_token ? 0 : sequence.length;
    if (next != end) window.start(call.inputs, slot, x, next);
    if (!call.writes_every_token) return store(index, 0);
    for (int t = 0; t < sequence.length; ++t) {
      window.push(window.load(x[t]));
      store(sequence.batch, sequence.first_token + t);
    }
  }

  // For a sequence without a slot, which is padding.
  DEVICE void zero_output() const {
    for (int t = begin; t < end; ++t) window.store(sequence.of(call.out)[t], {});
  }

 private:
  template <bool kNorm, class Token, class Out>
  DEVICE void take(const Token& x, Out& out) const {
    window.push(x);
    float y[Window<Config>::kCount];
#pragma unroll
    for (int c = 0; c < Window<Config>::kCount; ++c)
      y[c] = Config::kSilu ? activation<true>(window.sum(c)) : window.sum(c);
    if constexpr (kNorm) {
      const float inverse_norm = rsqrtf(window.dot(y, y) + call.inputs.eps);
#pragma unroll
      for (float& x : y) x *= Config::kRowLanes == 32 || window.normalized ? inverse_norm : 1.f;
    }
    out.store(y);
  }
};

template <class Config>
DEVICE void convolve_run(const Call<Config>& call, Window<Config>& window, int run) {
  const Job<Config> job(call, window, run);
  if (!job.exists()) return;
  const i64 slot = call.slots.load(job.index, 0, job.index);
  if (slot < 0) return job.zero_output();
  if (window.warp_normalized) {
    job.template convolve<true>(slot);
  } else {
    job.template convolve<false>(slot);
  }
  if (job.begin == 0 && call.new_history.data) job.write_history(slot);
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const u32 gate_blocks = Config::kGates ? call.gates.logits.blocks : 0;
  const u32 block = blockIdx.x - gate_blocks;
  Window<Config> window(call.inputs, block % call.inputs.blocks_across);
  call.concurrent ? ptx::run_beside_previous_kernel() : ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if constexpr (Config::kGates) {
    if (blockIdx.x < gate_blocks) return gate_runs::run(call.gates);
  }
  convolve_run(call, window, block / call.inputs.blocks_across);
  ptx::outlast_previous_kernel();
}

}  // namespace gdn::conv
