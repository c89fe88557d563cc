// Both scans of call.cuh in one launch, so that they share the card.
//
// A block walks one head of one sequence in one direction, and a warp owns 16 value columns. It
// holds S or dS transposed, so that each result of the serial chain is the next product's left
// operand. Tokens past the end are zeros, which leave the state as it is.
#pragma once

#include "gdn/backward/call.cuh"
#include "gdn/backward/pipeline.cuh"

namespace gdn::backward::scan {

template <class Config>
constexpr int kThreads = 32 * Config::kWarps;

template <class Config>
struct Stage {
  Tile<Config> k[kKeyBlocks<Config>], q[kKeyBlocks<Config>];
  PreparedChunk<Config> record;
  typename Config::Element rows[Config::kWarps][kChunk][16];  // of v, or of dO
};

template <class Config, bool kBackwards>
class Scan {
  using Block = typename Config::Block;
  using Element = typename Config::Element;
  static constexpr int kBlocks = kKeyBlocks<Config>;

  const Call<Config>& call;
  const int sequence, head, slab, warp = common::warp();
  const Stretch tokens{call, sequence};
  const int chunks = kChunks * ceil_div(tokens.length, kSegment);
  const i64 first_place = call.segment_index.first_of(call, sequence);
  const KeySegment<Config>* const keys =
      call.key_segments + first_place * call.key_heads + key_head_of(call, head);
  ValueSegment<Config>* const values = call.value_segments + first_place * call.value_heads + head;
  const View<const Element, 2> rows = tokens.of(kBackwards ? call.grad : call.v, head);
  Accumulator state[kBlocks] = {};

 public:
  DEVICE Scan(const Call<Config>& call, int sequence, int head, int slab)
      : call(call), sequence(sequence), head(head), slab(slab) {}

  DEVICE void run() {
    auto pipeline = pipeline_of<Stage<Config>, Config::kStages>(
        chunks, [this, step = 0](Stage<Config>& stage) mutable { fill(stage, chunk_at(step++)); });
    each_element(kBackwards ? call.grad_state : call.state,
                 [](float stored, float& held) { held = stored; });
#pragma unroll 1
    for (int step = 0; step < chunks; ++step) {
      const Stage<Config>& stage = pipeline.next();
      if (slab < kValueBlocks<Config>) advance(stage, chunk_at(step));
    }
    if (kBackwards) each_element(call.dstate, [](float& stored, float held) { stored = held; });
  }

 private:
  DEVICE u32 chunk_at(int step) const { return kBackwards ? chunks - 1 - step : step; }
  DEVICE ValueSegment<Config>& values_of(u32 chunk) const {
    return values[i64(chunk / kChunks) * call.value_heads];
  }

  DEVICE void fill(Stage<Config>& stage, u32 chunk) const {
    const KeySegment<Config>& segment = keys[i64(chunk / kChunks) * call.key_heads];
    copy<kThreads<Config>>(stage.k, segment.k[chunk % kChunks]);
    if (kBackwards) copy<kThreads<Config>>(stage.q, segment.q[chunk % kChunks]);
    copy<kThreads<Config>>(stage.record, &values_of(chunk).records[chunk % kChunks]);
    constexpr int kEach = sizeof(Piece) / sizeof(Element), kPieces = 16 / kEach;
#pragma unroll
    for (int top = 0; top < kChunk; top += 32 / kPieces) {
      const int row = top + lane() / kPieces, column = lane() % kPieces * kEach;
      const int t = chunk * kChunk + row, channel = 16 * slab + column;
      copy_piece(&stage.rows[warp][row][column], rows[t].data + channel,
                 t < tokens.length && channel < Config::kValueSize);
    }
  }

  DEVICE void advance(const Stage<Config>& stage, u32 chunk) {
    const PreparedChunk<Config>& record = stage.record;
    const auto from_start = record.from_start.for_block(0), to_end = record.to_end.for_block(0);
    const auto beta = record.beta.for_block(0);
    const Accumulator given = make_block([&](int e) {
      return widen(stage.rows[warp][fragment_column(e)][channel_at(fragment_row(e))]);
    });
    Slab<Config>& out = values_of(chunk).slabs[slab];
    const int own = chunk % kChunks;
    const Accumulator recalled = recall(stage, out, own == (kBackwards ? kChunks - 1 : 0));

    Accumulator x;
    if constexpr (kBackwards) {
      const Block grad = Block::of(given);
      out.tokens.grad[own].store(grad.transposed());
      x = product(grad, record.p.fetch_transposed());
      x = make_block([&](int e) { return x.value[e] + to_end(e) * recalled.value[e]; });
    } else {
      // Subtracted before rounding: v and what the state recalls may nearly cancel.
      x = make_block([&](int e) { return given.value[e] - from_start(e) * recalled.value[e]; });
    }
    x = product(Block::of(make_block([&](int e) { return -beta(e) * x.value[e]; })),
                kBackwards ? record.g.fetch_transposed() : record.g.fetch(), x);

    const Block by_key = Block::of(make_block(
        [&](int e) { return (kBackwards ? -from_start(e) : to_end(e)) * beta(e) * x.value[e]; }));
    const Block by_query =
        Block::of(make_block([&](int e) { return call.scale * from_start(e) * given.value[e]; }));
    const float whole = record.from_start.stored[3].slot[3];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      // Added apart from the tensor cores, whose truncation would build up in a state that lasts.
      Accumulator change = {};
      if constexpr (kBackwards) change = product(by_query, stage.q[i].fetch_transposed());
      change = product(by_key, stage.k[i].fetch_transposed(), change);
      state[i] = make_block([&](int e) { return fmaf(whole, state[i].value[e], change.value[e]); });
    }
    (kBackwards ? out.tokens.z : out.tokens.e)[own].store(Block::of(x).transposed());
  }

  // (K S)^T, in two chains. The rounded state is also the checkpoint.
  DEVICE Accumulator recall(const Stage<Config>& stage, Slab<Config>& out, bool keep) const {
    Accumulator sums[2] = {};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const Block rounded = Block::of(state[i]);
      if (keep)
        (kBackwards ? out.checkpoints[i].gradient : out.checkpoints[i].state).store(rounded);
      sums[i % 2] = product(rounded, stage.k[i].fetch(), sums[i % 2]);
    }
    return plus(sums[0], sums[1]);
  }

  template <class States, class Visit>
  DEVICE void each_element(const States& states, Visit visit) {
    if (!states.data) return;
    const int column = 16 * slab + channel_at(fragment_row(0)), first = lane() % 4 * 4;
    auto row = states[sequence][head][first];
    row.data = &row[column];
#pragma unroll
    for (int n = 0; n < 4 * kBlocks; ++n) {
      const int i = n / 4, slot = n % 4, e = slot % 2 + slot / 2 * 4;
      const bool inside =
          16 * i + 15 < Config::kKeySize || 16 * i + first + slot < Config::kKeySize;
#pragma unroll
      for (int r = 0; r < 4; r += 2) {
        if (inside && column + r < Config::kValueSize) visit(row[r], state[i].value[e + r]);
      }
      ptx::walk(row.data, (slot == 3 ? 13 : 1) * states.stride[2]);
    }
  }
};

// The backward scans come first, since they take longer.
template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kParts = ceil_div(kValueBlocks<Config>, Config::kWarps);
  const u32 each_way = gridDim.x / 2, index = blockIdx.x % each_way;
  const int slab = index % kParts * Config::kWarps + common::warp();
  const int head = index / kParts % call.value_heads, sequence = index / kParts / call.value_heads;
  if (blockIdx.x < each_way) {
    Scan<Config, true>(call, sequence, head, slab).run();
  } else {
    Scan<Config, false>(call, sequence, head, slab).run();
  }
}

}  // namespace gdn::backward::scan
