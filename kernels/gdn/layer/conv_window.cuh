// What both passes of the causal depthwise convolution share.
//
//     p[t, c] = bias[c] + sum_j weight[c, j] x[t - (kTaps - 1) + j, c]
//
// The channels are cut into rows of kRowSize. A group of kRowLanes lanes owns one row, a quad or
// two of channels each, and slides a window of the last kTaps inputs along the tokens. The inputs
// before a sequence's first token are its history, and never another sequence's.
#pragma once

#include "common/any_float.cuh"
#include "gdn/layer/activation.cuh"
#include "gdn/layer/row.cuh"
#include "gdn/layer/sequences.cuh"

namespace gdn::conv {

constexpr int kThreads = 128;

template <class Config>
struct Inputs {
  View<const typename Config::Element, 3> x;        // [batch, token, channel]
  View<const typename Config::Weight, 2> weight;    // [channel, tap]
  common::AnyFloats bias;                           // only with kBias
  View<const typename Config::History, 3> history;  // [slot, channel, token]; null for zeros
  Sequences sequences;
  int channels, normalized_rows;
  int blocks_across;  // that cover the channels
  float eps;
};

template <class Config>
using Share = RowShare<Config::kRowSize, Config::kRowLanes, Config::kVectorized>;

template <class Config>
struct Window : Share<Config> {
  static constexpr int kTaps = Config::kTaps, kCount = Share<Config>::kCount;
  using Element = typename Config::Element;
  using Token = typename Share<Config>::template Stored<Element>;

  // The lanes of a warp make their sums together, so it matters whether any of its rows has a norm.
  bool normalized, warp_normalized;
  float weights[kTaps][kCount], bias[kCount];
  float inputs[kTaps][kCount];  // oldest first

  DEVICE Window(const Inputs<Config>& call, int block)
      : Share<Config>(row_of(block, threadIdx.x) * Config::kRowSize, call.channels),
        normalized(row_of(block, threadIdx.x) < call.normalized_rows),
        warp_normalized(row_of(block, 32 * common::warp()) < call.normalized_rows) {}

  DEVICE void load_weights(const Inputs<Config>& call) {
    using Quad = common::Packed<typename Config::Weight, 4>;
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      // In a dense weight, four channels' taps are contiguous and fill kTaps quads exactly.
      const Quad* quads = (const Quad*)call.weight[min(this->channel(first), this->end - 4)].data;
#pragma unroll
      for (int n = 0; n < 4 * kTaps; n += 4) {
        const Quad quad = Config::kDenseWeight ? quads[n / 4] : Quad{};
#pragma unroll
        for (int i = n; i < n + 4; ++i) {
          const int c = first + i / kTaps, j = i % kTaps;
          weights[j][c] =
              Config::kDenseWeight ? quad[i - n] : widen(call.weight[this->clamped(c)][j]);
        }
      }
    }
#pragma unroll
    for (int c = 0; c < kCount; ++c)
      bias[c] = Config::kBias ? call.bias.load(this->clamped(c)) : 0.f;
  }

  // Fills the window with the inputs before token `next` of the sequence x.
  DEVICE void start(const Inputs<Config>& call, i64 slot, View<const Element, 2> x, int next) {
    Token before[kTaps];
    auto rows = this->cursor(x, next - (kTaps - 1));
#pragma unroll
    for (int j = 1; j < kTaps; ++j) before[j] = rows.load(next + j >= kTaps);
#pragma unroll
    for (int i = 0; i < kTaps * kCount; ++i) inputs[i / kCount][i % kCount] = 0.f;
    if (next < kTaps - 1 && call.history.data) load_history(call.history[slot]);
#pragma unroll
    for (int j = 1; j < kTaps; ++j) {
      if (next + j >= kTaps) push(before[j]);
    }
  }

  DEVICE void push(const Token& x) {
#pragma unroll
    for (int i = 0; i < kTaps * kCount; ++i) {
      const int j = i / kCount, c = i % kCount;
      inputs[j][c] = j + 1 < kTaps ? inputs[min(j + 1, kTaps - 1)][c] : x[c];
    }
  }

  // p of the last token pushed.
  DEVICE float sum(int c) const {
    float p = bias[c];
#pragma unroll
    for (int j = 0; j < kTaps; ++j) p = fmaf(weights[j][c], inputs[j][c], p);
    return p;
  }

  template <class History>
  DEVICE void store_history(View<History, 2> history) {
    using Vector = common::Vector<History, kHistoryWidth>;
    each_history_vector(history, [](History& first, auto input) {
      Vector rounded;
#pragma unroll
      for (int i = 0; i < kHistoryWidth; ++i) rounded.at[i] = narrow<History>(input(i));
      reinterpret_cast<Vector&>(first) = rounded;
    });
  }

 private:
  // In a dense history, four channels' entries are contiguous and fill kTaps - 1 quads exactly.
  static constexpr int kHistoryWidth = Config::kDenseHistory ? 4 : 1;

  DEVICE static int row_of(int block, int thread) {
    return (u32(block) * kThreads + thread) / Config::kRowLanes;
  }

  template <class History>
  DEVICE void load_history(View<const History, 2> history) {
    using Vector = common::Vector<History, kHistoryWidth>;
    each_history_vector(history, [](const History& first, auto input) {
      const Vector loaded = reinterpret_cast<const Vector&>(first);
#pragma unroll
      for (int i = 0; i < kHistoryWidth; ++i) input(i) = widen(loaded.at[i]);
    });
  }

  // Calls visit(first element, input) for each vector of the history whose channels exist. input(i)
  // is the window's float& that corresponds to the vector's element i.
  template <class History, class Visit>
  DEVICE void each_history_vector(View<History, 2> history, Visit visit) {
    constexpr int kLength = kTaps > 1 ? kTaps - 1 : 1;
#pragma unroll
    for (int n = 0; n < kCount * (kTaps - 1); n += kHistoryWidth) {
      if (!this->exists(n / kLength)) continue;
      visit(history[this->channel(n / kLength)][n % kLength],
            [&](int i) -> float& { return inputs[1 + (n + i) % kLength][(n + i) / kLength]; });
    }
  }
};

}  // namespace gdn::conv
