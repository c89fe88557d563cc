// The backward pass of conv.cuh, but for the histories' gradients (conv_history_backward.cuh).
//
// The tokens of all sequences are cut into a few long runs, and a block takes some rows of one. A
// run may hold pieces of many sequences. Each run leaves its own sums of the weights' gradients,
// which sum_partials.cuh adds up, so long runs keep those few. There is no shared memory and no
// barrier, and all arithmetic is float32.
#pragma once

#include "gdn/layer/conv_gradients.cuh"
#include "gdn/layer/gate_runs.cuh"
#include "ptx/pdl.cuh"

namespace gdn::conv_backward {

constexpr int kPrefetched = 4;  // tokens past the last one loaded

template <class Config>
struct Call {
  conv::Inputs<Config> inputs;
  View<const typename Config::Element, 3> grad_out;
  View<typename Config::Element, 3> grad_x;
  View<float, 3> partials;  // [run, tap, channel]; the bias follows the last tap
  gate_runs::Backward<Config> gates;
  int run_length;
};

template <class Config>
struct Job {
  using Window = conv::GradientWindow<Config>;
  static constexpr int kTaps = Config::kTaps, kCount = Window::kCount;
  static constexpr int kInFlight = Config::kInFlight;

  const Call<Config>& call;
  Window window;
  float grad_weights[kTaps + 1][kCount] = {};

  // Gives the gradients of the inputs [begin, end) of a sequence, and adds those tokens' terms.
  template <bool kNorm>
  DEVICE void piece(int index, int begin, int end) {
    const Sequence sequence = call.inputs.sequences[index];
    // The last inputs reach kTaps - 1 later tokens. Past the sequence's end, those are zeros.
    const int stop = end + kTaps - 1, readable = min(stop, sequence.length);
    auto x = window.cursor(sequence.of(call.inputs.x), begin);
    auto grad_out = window.cursor(sequence.of(call.grad_out), begin);
    auto grad_x = window.cursor(sequence.of(call.grad_x), begin - (kTaps - 1));
    struct Batch {
      typename Window::Token x[kInFlight], grad_out[kInFlight];
    };
    // `inner` promises that every token concerned is the piece's own, which spares their masks.
    const auto fetch = [&](int base, bool inner) {
      Batch batch;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        batch.x[i] = x.load(inner || base + i < readable);
        batch.grad_out[i] = grad_out.load(inner || base + i < readable);
      }
      return batch;
    };
    Batch next = fetch(begin, false);
    const auto take = [&](int base, bool inner) {
      const Batch batch = next;
      next = fetch(base + kInFlight, inner);
      // The registers hold too few loads to keep memory busy. Lanes that share a sector take a
      // token each.
      const int ahead = kPrefetched + lane() % kInFlight;
      if (inner) {
        x.prefetch(ahead, base + 2 * kInFlight + ahead <= readable);
        grad_out.prefetch(ahead, base + 2 * kInFlight + ahead <= readable);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int t = base + i;
        window.template push<kNorm>(batch.x[i], batch.grad_out[i], call.inputs.eps);
        grad_x.store(window.grad_inputs[0], inner || (t >= begin + kTaps - 1 && t < stop));
        add_terms(inner || t < end);
      }
    };
    window.start(call.inputs, index, sequence.of(call.inputs.x), begin);
#pragma unroll 1
    for (int base = begin; base < stop; base += kInFlight) {
      if (Config::kVectorized && base >= begin + kTaps - 1) {
#pragma unroll 1
        for (; base + 2 * kInFlight <= end; base += kInFlight) take(base, true);
      }
      take(base, false);
    }
  }

  DEVICE void add_terms(bool own) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float grad_sum = own ? window.grad_sum[c] : 0.f;
#pragma unroll
      for (int j = 0; j < kTaps; ++j)
        grad_weights[j][c] = fmaf(grad_sum, window.inputs[j][c], grad_weights[j][c]);
      if constexpr (Config::kBias) grad_weights[kTaps][c] += grad_sum;
    }
  }

  template <bool kNorm>
  DEVICE void all_pieces(int run) {
    const Sequences& sequences = call.inputs.sequences;
    const int begin = run * call.run_length;
    const int end = begin + min(call.run_length, sequences.start(sequences.count) - begin);
    for (int n = sequences.at(begin); sequences.start(n) < end; ++n) {
      const int start = sequences.start(n);
      const int from = max(begin, start), to = min(end, sequences.start(n + 1));
      if (from < to) piece<kNorm>(n, from - start, to - start);
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const u32 gate_blocks = Config::kGates ? call.gates.logits.blocks : 0;
  const u32 block = blockIdx.x - gate_blocks, run = block / call.inputs.blocks_across;
  Job<Config> job{call, {call.inputs, int(block % call.inputs.blocks_across)}};
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if constexpr (Config::kGates) {
    if (blockIdx.x < gate_blocks) return gate_runs::run(call.gates);
  }

  job.window.load_weights(call.inputs);
  if (job.window.warp_normalized) {
    job.template all_pieces<true>(run);
  } else {
    job.template all_pieces<false>(run);
  }
#pragma unroll
  for (int j = 0; j < Config::kTaps + Config::kBias; ++j)
    job.window.store(call.partials[run][j], job.grad_weights[j]);
}

}  // namespace gdn::conv_backward
