// The start of the layer: a causal convolution of each channel, SiLU, and the L2 norm of each row
// of q and k. All arithmetic is float32, and the same for a prompt as for single tokens.
//
// The channels are cut into rows of kHeadSize. kRowLanes lanes own a row for a run of tokens, a
// quad or two each, and slide a window of the last inputs along it. The first run is the only one
// that reads the history, so it also writes the new one, and the two cannot race.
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
  int run, runs, blocks_across;  // a run is at least as long as the history
  float eps;
};

// A thread's quad of channels from `first` on, of which those before `end` exist.
template <class Config>
struct Window {
  static constexpr int kTaps = Config::kTaps;
  using Packed = common::Packed<typename Config::Element, 4>;

  // In a dense history, the lines of four channels are whole quads, end to end.
  static constexpr int kTogether = Config::kDenseHistory ? 4 : 1;
  using History = typename Config::History;
  using Remembered = common::Vector<History, kTogether>;

  int first, end;
  float weights[kTaps][4], inputs[kTaps][4] = {};  // oldest first

  // A channel that does not exist reads the last one that does, and its result goes nowhere.
  DEVICE int channel(int c) const { return min(first + c, end - 1); }

  DEVICE Packed fetch(View<const typename Config::Element, 1> row, bool real = true) const {
    if (!Config::kVectorized && !real) return {};
    return Packed::template load<Config::kVectorized>(row, first, real ? end : 0);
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

  // The inputs before token `next`, which is 0 or at least as large as the history.
  template <class Rows>
  DEVICE void start(View<History, 2> history, Rows x, int next) {
    if (next == 0) {
      each_remembered(history, [](Remembered& stored, auto input) {
        const Remembered loaded = stored;
#pragma unroll
        for (int i = 0; i < kTogether; ++i) input(i) = common::widen(loaded.at[i]);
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
    each_remembered(history, [](Remembered& stored, auto input) {
      Remembered rounded;
#pragma unroll
      for (int i = 0; i < kTogether; ++i) rounded.at[i] = common::narrow<History>(input(i));
      stored = rounded;
    });
  }

 private:
  // Calls visit(elements of the history, i -> float&) for the channels that exist.
  template <class Visit>
  DEVICE void each_remembered(View<History, 2> history, Visit visit) {
    constexpr int kLength = kTaps > 1 ? kTaps - 1 : 1;
#pragma unroll
    for (int n = 0; n < 4 * (kTaps - 1); n += kTogether) {
      if (first + n / kLength >= end) continue;
      visit(reinterpret_cast<Remembered&>(history[first + n / kLength][n % kLength]),
            [&](int i) -> float& { return inputs[1 + (n + i) % kLength][(n + i) / kLength]; });
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kLanes = Config::kRowLanes, kQuads = ceil_div(Config::kHeadSize, 4 * kLanes);
  constexpr int kDepth = 8 / kQuads;  // tokens whose loads are under way together
  const u32 across = blockIdx.x % call.blocks_across, down = blockIdx.x / call.blocks_across;
  const int batch = down / call.runs, first_token = down % call.runs * call.run;
  const int row = (across * kThreads + threadIdx.x) / kLanes;
  const int warp_row = (across * kThreads + 32 * common::warp()) / kLanes;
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
  if (slot < 0) {
    for (int t = first_token; t < last_token; ++t) store({});
    return;
  }
#pragma unroll
  for (auto& window : windows) {
    window.load_weights(call.weight);
    window.start(call.history[slot], x, first_token);
  }
  for (int top = first_token; top < last_token; top += kDepth) {
    typename Window<Config>::Packed fetched[kDepth][kQuads];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
#pragma unroll
      for (int j = 0; j < kQuads; ++j)
        fetched[i][j] = windows[j].fetch(next_in, top + i < last_token);
      ptx::walk(next_in.data, call.x.stride[1]);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (top + i >= last_token) break;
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
          const bool real = Config::kHeadSize == 4 * kLanes * kQuads ||
                            windows[c / 4].first + c % 4 < windows[c / 4].end;
          if (real) squares = fmaf(y[c / 4].at[c % 4], y[c / 4].at[c % 4], squares);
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
  if (first_token > 0) return;
#pragma unroll
  for (auto& window : windows) {
    if (last_token < call.tokens) window.start(call.history[slot], x, call.tokens);
    window.store(call.history[slot]);
  }
}

}  // namespace gdn::conv
