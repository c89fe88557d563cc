// The start of the layer: a causal depthwise convolution, SiLU, and the L2 norm of each head of q
// and k.
//
//     y[t, c] = silu(sum_j weight[c, j] x[t - (kTaps - 1) + j, c])
//
// The channels are cut into rows of kHeadSize, and the tokens into runs. A group of kRowLanes lanes
// owns one row for one run, a quad or two of channels each, and slides a window of the last kTaps
// inputs along the run. There is no shared memory and no barrier.
//
// The history holds the kTaps - 1 inputs before the first token. Only the first run reads it, so
// that run also writes the new history, and the read and the write cannot race.
//
// All arithmetic is float32, and is the same for a prompt as for single tokens.
#pragma once

#include "common/packed.cuh"
#include "common/warp.cuh"
#include "gdn/pool.cuh"
#include "ptx/pdl.cuh"

namespace gdn::conv {

using common::ceil_div;
using common::Quad;
using common::View;

constexpr int kThreads = 128;

template <class Config>
struct Call {
  View<const typename Config::Element, 3> x;  // [batch, token, channel]
  View<typename Config::Element, 3> out;
  View<const typename Config::Weight, 2> weight;  // [channel, tap]
  View<typename Config::History, 3> history;      // [slot, channel, token]
  Slots slots;
  int tokens, channels, normalized_rows;
  // `run` is the tokens in a run. It is at least as long as the history, so that later runs find
  // all their inputs in x. `blocks_across` blocks cover the channels.
  int run, runs, blocks_across;
  float eps;
};

// The sliding window of a thread's four channels from `first` on. Only those before `end` exist.
template <class Config>
struct Window {
  static constexpr int kTaps = Config::kTaps;
  using Packed = common::Packed<typename Config::Element, 4>;

  // In a dense history, four channels' entries are contiguous and fill kTaps - 1 quads exactly.
  static constexpr int kHistoryWidth = Config::kDenseHistory ? 4 : 1;
  using History = typename Config::History;
  using HistoryVector = common::Vector<History, kHistoryWidth>;

  int first, end;
  float weights[kTaps][4], inputs[kTaps][4] = {};  // oldest first

  // A channel past the end reads the last valid channel instead, and its result is dropped.
  DEVICE int channel(int c) const { return min(first + c, end - 1); }

  DEVICE Packed fetch(View<const typename Config::Element, 1> row, bool valid = true) const {
    if (!Config::kVectorized && !valid) return {};
    return Packed::template load<Config::kVectorized>(row, first, valid ? end : 0);
  }

  DEVICE void load_weights(View<const typename Config::Weight, 2> weight) {
#pragma unroll
    for (int i = 0; i < 4 * ceil_div(kTaps, 4); ++i) {
      const int c = i % 4, tap = i / 4 * 4;
      const Quad taps = common::load_quad(weight[channel(c)], tap, kTaps);
#pragma unroll
      for (int j = tap; j < min(tap + 4, +kTaps); ++j) weights[j][c] = taps.at[j - tap];
    }
  }

  // Fills the window with the inputs before token `next`. They come from the history if `next` is
  // 0, and otherwise from x, in which case `next` must be at least the history's length.
  template <class Rows>
  DEVICE void start(View<History, 2> history, Rows x, int next) {
    if (next == 0) {
      each_history_vector(history, [](HistoryVector& stored, auto input) {
        const HistoryVector loaded = stored;
#pragma unroll
        for (int i = 0; i < kHistoryWidth; ++i) input(i) = common::widen(loaded.at[i]);
      });
    } else {
#pragma unroll
      for (int j = 1; j < kTaps; ++j) push(fetch(x[next - kTaps + j]));
    }
  }

  DEVICE void push(const Packed& x) {
#pragma unroll
    for (int i = 0; i < 4 * kTaps; ++i) {
      inputs[i / 4][i % 4] =
          i / 4 + 1 < kTaps ? inputs[min(i / 4 + 1, kTaps - 1)][i % 4] : x[i % 4];
    }
  }

  DEVICE Quad activation() const {
    Quad y = {};
#pragma unroll
    for (int c = 0; c < 4; ++c) {
#pragma unroll
      for (int j = 0; j < kTaps; ++j) y.at[c] = fmaf(weights[j][c], inputs[j][c], y.at[c]);
      y.at[c] = __fdividef(y.at[c], 1.f + __expf(-y.at[c]));
    }
    return y;
  }

  DEVICE void store(View<History, 2> history) {
    each_history_vector(history, [](HistoryVector& stored, auto input) {
      HistoryVector rounded;
#pragma unroll
      for (int i = 0; i < kHistoryWidth; ++i) rounded.at[i] = common::narrow<History>(input(i));
      stored = rounded;
    });
  }

 private:
  // Calls visit(stored, input) for each vector of the history whose channels exist. input(i) is the
  // window's float& that corresponds to stored.at[i].
  template <class Visit>
  DEVICE void each_history_vector(View<History, 2> history, Visit visit) {
    constexpr int kLength = kTaps > 1 ? kTaps - 1 : 1;
#pragma unroll
    for (int n = 0; n < 4 * (kTaps - 1); n += kHistoryWidth) {
      if (first + n / kLength >= end) continue;
      visit(reinterpret_cast<HistoryVector&>(history[first + n / kLength][n % kLength]),
            [&](int i) -> float& { return inputs[1 + (n + i) % kLength][(n + i) / kLength]; });
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kLanes = Config::kRowLanes, kQuads = ceil_div(Config::kHeadSize, 4 * kLanes);
  constexpr int kInFlight = 8 / kQuads;  // tokens whose loads are issued together
  const u32 channel_block = blockIdx.x % call.blocks_across,
            run_index = blockIdx.x / call.blocks_across;
  const int batch = run_index / call.runs, first_token = run_index % call.runs * call.run;
  const int row = (channel_block * kThreads + threadIdx.x) / kLanes;
  const int warp_row = (channel_block * kThreads + 32 * common::warp()) / kLanes;
  const int last_token = min(first_token + call.run, call.tokens);
  const auto x = call.x[batch];
  auto next_in = x[first_token];
  auto next_out = call.out[batch][first_token];
  Window<Config> windows[kQuads];
#pragma unroll
  for (int j = 0; j < kQuads; ++j) {
    windows[j].first = row * Config::kHeadSize + 4 * (j * kLanes + threadIdx.x % kLanes);
    windows[j].end = min((row + 1) * Config::kHeadSize, call.channels);
  }
  const auto store = [&](const Quad(&y)[kQuads]) {
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      const int first = windows[j].first, end = windows[j].end;
      if (first < end)
        common::store_rounded(common::quads_of<Config::kVectorized>(next_out), first, end, y[j]);
    }
    ptx::walk(next_out.data, call.out.stride[1]);
  };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const i64 slot = call.slots.load(batch, 0, batch);
  // A row without a slot is padding: its output is zero and no history changes.
  if (slot < 0) {
    for (int t = first_token; t < last_token; ++t) store({});
    return;
  }
#pragma unroll
  for (auto& window : windows) {
    window.load_weights(call.weight);
    window.start(call.history[slot], x, first_token);
  }
  for (int base = first_token; base < last_token; base += kInFlight) {
    typename Window<Config>::Packed fetched[kInFlight][kQuads];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < kQuads; ++j)
        fetched[i][j] = windows[j].fetch(next_in, base + i < last_token);
      ptx::walk(next_in.data, call.x.stride[1]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (base + i >= last_token) break;
      Quad y[kQuads];
#pragma unroll
      for (int j = 0; j < kQuads; ++j) {
        windows[j].push(fetched[i][j]);
        y[j] = windows[j].activation();
      }
      if (warp_row < call.normalized_rows) {
        float squares = 0.f;
#pragma unroll
        for (int c = 0; c < 4 * kQuads; ++c) {
          const bool valid = Config::kHeadSize == 4 * kLanes * kQuads ||
                             windows[c / 4].first + c % 4 < windows[c / 4].end;
          if (valid) squares = fmaf(y[c / 4].at[c % 4], y[c / 4].at[c % 4], squares);
        }
        const float inverse = rsqrtf(common::sum_lanes<kLanes>(squares) + call.eps);
#pragma unroll
        for (int c = 0; c < 4 * kQuads; ++c) {
          y[c / 4].at[c % 4] *= row < call.normalized_rows ? inverse : 1.f;
        }
      }
      store(y);
    }
  }
  // The first run writes the new history. Unless it is also the last run, it reloads its window
  // from the end of the sequence.
  if (first_token > 0) return;
#pragma unroll
  for (auto& window : windows) {
    if (last_token < call.tokens) window.start(call.history[slot], x, call.tokens);
    window.store(call.history[slot]);
  }
}

}  // namespace gdn::conv
