// Both scans of call.cuh, in one launch so that they run side by side on the card.
//
// A block walks some value columns of one head of one sequence in one direction, and a warp owns a
// slab of 16 columns. The warp holds S or dS transposed, so that each result of the serial chain is
// the next product's left operand. Chunks arrive through pipeline.cuh, which has the only barriers.
// Tokens past the end are zeros, which leave the state unchanged.
//
// With scaled blocks, the registers hold the state times a gain (common/range.cuh), which what is
// added to it shares. The gain follows a bound that each chunk advances and each checkpoint renews.
#pragma once

#include "gdn/backward/call.cuh"
#include "gdn/segments/slab.cuh"

namespace gdn::backward::scan {

template <class Config>
constexpr int kThreads = 32 * Config::kWarps;

template <class Config>
struct Stage {
  RowTile<Config> k[kKeyBlocks<Config>], q[kKeyBlocks<Config>];
  PreparedChunk<Config> prepared;
  SlabInput<Config> inputs[Config::kWarps];  // v forwards, dO backwards
};

// Used only with scaled blocks.
struct StateGain {
  float inverse = 1.f;
  float bound = 0.f;  // on the state's true entries

  // Moves on to the state after a chunk that adds at most `added` to an entry, and returns its
  // gain.
  DEVICE float advance(float chunk_decay, float added) {
    bound = fmaf(chunk_decay, bound, common::max_lanes(added));
    const float gain = common::gain_for(bound);
    inverse = common::inverse_of_power(gain);
    return gain;
  }
};

template <class Config, bool kBackwards>
class Scan {
  using Block = typename Config::Block;
  using RowBlock = typename Config::RowBlock;
  using Element = typename Config::Element;
  static constexpr int kBlocks = kKeyBlocks<Config>;

  const Call<Config>& call;
  const int sequence, head, slab, warp = common::warp();
  const TokenRange tokens{call, sequence};
  const int chunks = kChunks * ceil_div(tokens.length, kSegment);
  const i64 first_index = call.segment_index.first_of(call, sequence);
  const KeySegment<Config>* const keys =
      call.key_segments + first_index * call.key_heads + key_head_of(call, head);
  ValueSegment<Config>* const values = call.value_segments + first_index * call.value_heads + head;
  const View<const Element, 2> rows = tokens.of(kBackwards ? call.grad : call.v, head);
  Accumulator state[kBlocks] = {};

 public:
  DEVICE Scan(const Call<Config>& call, int sequence, int head, int slab)
      : call(call), sequence(sequence), head(head), slab(slab) {}

  DEVICE void run() {
    auto pipeline = make_pipeline<Stage<Config>, Config::kStages>(
        chunks, [this, step = 0](Stage<Config>& stage) mutable { fill(stage, chunk_at(step++)); });
    each_element(kBackwards ? call.grad_state : call.state,
                 [](float stored, float& held) { held = stored; });
    StateGain state_gain;
    if constexpr (kScaled<Config>) {
      const float gain = common::gain_for(common::largest(state));
      scale_state(gain);
      state_gain.inverse = common::inverse_of_power(gain);
    }
#pragma unroll 1
    for (int step = 0; step < chunks; ++step) {
      const Stage<Config>& stage = pipeline.next();
      if (slab < kValueBlocks<Config>) advance(stage, chunk_at(step), state_gain);
    }
    if constexpr (kScaled<Config>) scale_state(state_gain.inverse);
    if (kBackwards) each_element(call.dstate, [](float& stored, float held) { stored = held; });
  }

 private:
  DEVICE u32 chunk_at(int step) const { return kBackwards ? chunks - 1 - step : step; }
  DEVICE ValueSegment<Config>& values_of(u32 chunk) const {
    return values[i64(chunk / kChunks) * call.value_heads];
  }

  DEVICE void scale_state(float factor) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) state[i] = common::scaled(state[i], factor);
  }

  DEVICE void fill(Stage<Config>& stage, u32 chunk) const {
    const KeySegment<Config>& segment = keys[i64(chunk / kChunks) * call.key_heads];
    copy<kThreads<Config>>(stage.k, segment.k[chunk % kChunks]);
    if (kBackwards) copy<kThreads<Config>>(stage.q, segment.q[chunk % kChunks]);
    copy<kThreads<Config>>(stage.prepared, &values_of(chunk).prepared[chunk % kChunks]);
    stage.inputs[warp].start(rows, tokens.length, chunk, slab);
  }

  DEVICE void advance(const Stage<Config>& stage, u32 chunk, StateGain& state_gain) {
    const float inverse_gain = state_gain.inverse;
    const PreparedChunk<Config>& prepared = stage.prepared;
    const auto from_start = prepared.from_start.for_block(0), to_end = prepared.to_end.for_block(0);
    const auto beta = prepared.beta.for_block(0);
    const Accumulator input = stage.inputs[warp].load();
    Slab<Config>& out = values_of(chunk).slabs[slab];
    const int chunk_in_segment = chunk % kChunks;
    const bool is_checkpoint = chunk_in_segment == (kBackwards ? kChunks - 1 : 0);
    if constexpr (kScaled<Config>) {
      if (is_checkpoint) state_gain.bound = common::largest(state) * inverse_gain;
    }
    const Accumulator recalled = recall(stage, out, is_checkpoint, inverse_gain);
    const auto recall_factor = [&](float decay) {
      return kScaled<Config> ? decay * inverse_gain : decay;
    };

    // x becomes E^T forwards, and Z^T backwards.
    Accumulator x;
    if constexpr (kBackwards) {
      const RowBlock grad = RowBlock::of(input);
      out.tokens.grad[chunk_in_segment].store(grad.transposed());
      x = product(grad, prepared.p.fetch_transposed());
      x = make_block(
          [&](int e) { return x.value[e] + recall_factor(to_end(e)) * recalled.value[e]; });
    } else {
      // Subtract before rounding, because v and what the state recalls may nearly cancel.
      x = make_block(
          [&](int e) { return input.value[e] - recall_factor(from_start(e)) * recalled.value[e]; });
    }
    x = product(Block::of(make_block([&](int e) { return -beta(e) * x.value[e]; })),
                kBackwards ? prepared.g.fetch_transposed() : prepared.g.fetch(), x);

    const auto key_weight = [&](int e) {
      return (kBackwards ? -from_start(e) : to_end(e)) * beta(e) * x.value[e];
    };
    const auto query_weight = [&](int e) { return call.scale * from_start(e) * input.value[e]; };
    float gain = 1.f;
    if constexpr (kScaled<Config>) {
      float added = common::largest_in_lane(make_block(key_weight)) * prepared.of_keys;
      if (kBackwards)
        added += common::largest_in_lane(make_block(query_weight)) * prepared.of_queries;
      gain = state_gain.advance(prepared.chunk_decay(), added);
    }
    const auto operand = [&](auto weight) {
      return RowBlock::of(
          make_block([&](int e) { return kScaled<Config> ? weight(e) * gain : weight(e); }));
    };
    const RowBlock by_key = operand(key_weight), by_query = operand(query_weight);
    float chunk_decay = prepared.chunk_decay();
    if constexpr (kScaled<Config>) chunk_decay = chunk_decay * inverse_gain * gain;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      // The change is added outside the tensor cores. They truncate their sums, and that error
      // would build up in a state that decays slowly.
      Accumulator change = {};
      if constexpr (kBackwards) change = product(by_query, stage.q[i].fetch_transposed());
      change = product(by_key, stage.k[i].fetch_transposed(), change);
      state[i] =
          make_block([&](int e) { return fmaf(chunk_decay, state[i].value[e], change.value[e]); });
    }
    (kBackwards ? out.tokens.z : out.tokens.e)[chunk_in_segment].store(Block::of(x).transposed());
  }

  // Returns (K S)^T times the gain, summed in two independent chains of products. The state is
  // rounded for this anyway, so the checkpoint is stored from here.
  DEVICE Accumulator recall(const Stage<Config>& stage, Slab<Config>& out, bool is_checkpoint,
                            float inverse_gain) const {
    Accumulator sums[2] = {};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const RowBlock rounded = RowBlock::of(state[i]);
      if (is_checkpoint) {
        auto& checkpoint = kBackwards ? out.checkpoints[i].grad_state : out.checkpoints[i].state;
        if constexpr (kScaled<Config>)
          checkpoint.store({rounded, inverse_gain});
        else
          checkpoint.store(rounded);
      }
      sums[i % 2] = product(rounded, stage.k[i].fetch(), sums[i % 2]);
    }
    return plus(sums[0], sums[1]);
  }

  template <class States, class Visit>
  DEVICE void each_element(const States& states, Visit visit) {
    each_state_element<Config>(state, states, sequence, head, slab, visit);
  }
};

// The first half of the grid runs the backward scans, which take longer and so should start first.
template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kParts = ceil_div(kValueBlocks<Config>, Config::kWarps);
  const u32 blocks_each_way = gridDim.x / 2, index = blockIdx.x % blocks_each_way;
  const int slab = index % kParts * Config::kWarps + common::warp();
  const int head = index / kParts % call.value_heads, sequence = index / kParts / call.value_heads;
  if (blockIdx.x < blocks_each_way) {
    Scan<Config, true>(call, sequence, head, slab).run();
  } else {
    Scan<Config, false>(call, sequence, head, slab).run();
  }
}

}  // namespace gdn::backward::scan
