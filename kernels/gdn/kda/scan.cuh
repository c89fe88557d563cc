// The passes of chunk.cuh in chunks of 16 tokens, for any card and head size. The two passes of the
// backward pass share a launch, so that they run side by side.
//
// A block walks some value columns of one head of one sequence, and a warp owns a slab of 16. It
// holds S or dS transposed, so that each result of the serial chain is the next product's left
// operand. Chunks arrive through common/pipeline.cuh, which has the only barriers.
#pragma once

#include "gdn/kda/chunk.cuh"
#include "gdn/segments/slab.cuh"
#include "ptx/pdl.cuh"

namespace gdn::kda::scan {

template <class Config>
constexpr int kThreads = 32 * Config::kWarps;

template <class Config>
struct Stage {
  SlabInput<Config> inputs[Config::kWarps];
  Staged<Config, PreparedChunk<Config>> prepared;
};

template <class Config, Pass kPass>
class Scan {
  using Block = typename Config::Block;
  using Job = gdn::Job<Config, 16 * Config::kWarps>;
  static constexpr int kBlocks = kKeyBlocks<Config>;
  static constexpr bool kReverse = kPass == Pass::kReverse;

  const Job job;
  const Scratch<Config>& scratch;
  const int warp = common::warp(), slab = job.first_column / 16 + warp;
  // The backward pass fills its last segment with zeros.
  const int chunks = kPass == Pass::kOutput ? ceil_div(job.length, kChunk)
                                            : kChunks * ceil_div(job.length, kSegment);
  const i64 first_entry = scratch.first_entry(job);
  Accumulator state[kBlocks] = {};

 public:
  DEVICE Scan(const Call<Config>& call, const Scratch<Config>& scratch, u32 index)
      : job(call, index), scratch(scratch) {}

  DEVICE void run() {
    auto pipeline = make_pipeline<Stage<Config>, Config::kStages>(
        chunks, [this, step = 0](Stage<Config>& stage) mutable { fill(stage, chunk_at(step++)); });
    each_state_element<Config>(state, states_in(job.call, job.sequence), job.sequence, job.head,
                               slab, [](float stored, float& held) { held = stored; });
#pragma unroll 1
    for (int step = 0; step < chunks; ++step) {
      const Stage<Config>& stage = pipeline.next();
      const u32 chunk = chunk_at(step);
      if (slab >= kValueBlocks<Config>) continue;
      if constexpr (kStagesOperands<Config>) {
        advance(stage.prepared, stage.inputs[warp].load(), chunk);
      } else {
        advance(prepared_at(chunk), stage.inputs[warp].load(), chunk);
      }
    }
    each_state_element<Config>(state, states_out(job.call, job.sequence), job.sequence, job.head,
                               slab, [](float& stored, float held) { stored = held; });
  }

 private:
  DEVICE u32 chunk_at(int step) const { return kReverse ? chunks - 1 - step : step; }
  DEVICE i64 entry_of(u32 chunk) const {
    return first_entry + i64(chunk / kChunks) * job.call.value_heads;
  }
  DEVICE const PreparedChunk<Config>& prepared_at(u32 chunk) const {
    return scratch.prepared[entry_of(chunk)][chunk % kChunks];
  }
  DEVICE Slab<Config>& saved_at(u32 chunk) const {
    return scratch.saved[entry_of(chunk)].slabs[slab];
  }

  DEVICE void fill(Stage<Config>& stage, u32 chunk) const {
    constexpr int kUnused = PreparedChunk<Config>::template kUnusedBytes<kPass>;
    if constexpr (kStagesOperands<Config>)
      copy<kThreads<Config>, kUnused>(stage.prepared, &prepared_at(chunk));
    stage.inputs[warp].start(job.v(), job.length, chunk, slab);
  }

  // `input` is V^T, or dO^T in reverse.
  DEVICE void advance(const PreparedChunk<Config>& prepared, const Accumulator& input, u32 chunk) {
    const Block grad = Block::of(input);
    const ColumnValues beta = prepared.beta.for_block(0);
    const auto& read_keys = (kReverse ? prepared.key_out : prepared.key_in).tiles;
    const auto& written_keys = (kReverse ? prepared.key_in : prepared.key_out).tiles;
    const bool is_checkpoint =
        kPass != Pass::kOutput && chunk % kChunks == (kReverse ? kChunks - 1 : 0);

    // Each sum is two independent chains of products.
    Accumulator recalled[2] = {}, output[2] = {};
    if constexpr (kReverse) recalled[1] = product(grad, prepared.p.tiles[0].fetch_transposed());
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (kBlocks > 12 && i % 4 == 0) ptx::stop_reordering();
      const Block rounded = Block::of(state[i]);
      if (is_checkpoint) {
        auto& checkpoint = saved_at(chunk).checkpoints[i];
        (kReverse ? checkpoint.grad_state : checkpoint.state).store(rounded);
      }
      recalled[i % 2] = product(rounded, read_keys[i].fetch_right(), recalled[i % 2]);
      if constexpr (kPass == Pass::kOutput)
        output[i % 2] = product(prepared.query_in.tiles[i].fetch(), rounded, output[i % 2]);
    }

    // x becomes E^T or Z^T. v and what the state recalls may nearly cancel, so they are added
    // before they are rounded.
    Accumulator x = plus(recalled[0], recalled[1]);
    if constexpr (!kReverse) x = plus(x, input);
    x = product(
        Block::of(scale_columns(x, beta)),
        kReverse ? prepared.g.tiles[0].fetch_transposed() : prepared.g.tiles[0].fetch_right(), x);
    const Block delta = Block::of(scale_columns(x, beta));

#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (kBlocks > 12 && i % 4 == 0) ptx::stop_reordering();
      // The change is added outside the tensor cores. They truncate their sums, and that error
      // would build up in a state that decays slowly.
      Accumulator change = product(delta, written_keys[i].fetch_transposed());
      if constexpr (kReverse)
        change = product(grad, prepared.query_in.tiles[i].fetch_transposed(), change);
      const ColumnValues decay = prepared.decay.for_block(i);
      state[i] =
          make_block([&](int e) { return fmaf(decay(e), state[i].value[e], change.value[e]); });
    }

    if constexpr (kPass == Pass::kOutput) {
      store_result(chunk, product(prepared.p.tiles[0].fetch(), delta, plus(output[0], output[1])));
    } else {
      auto& tokens = saved_at(chunk).tokens;
      (kReverse ? tokens.z : tokens.e)[chunk % kChunks].store(Block::of(x).transposed());
      if constexpr (kReverse) {
        tokens.grad[chunk % kChunks].store(grad.transposed());
        store_result(chunk, delta.transposed().widened());
      }
    }
  }

  // O or dV, as [token, value].
  DEVICE void store_result(u32 chunk, const Accumulator& result) const {
    const int first = chunk * kChunk;
    const Rows<typename Config::Output, Config::kValueSize, Config::kVectorizedOutput> rows = {
        job.out().from(first), job.length - first};
    rows.store(slab, result);
  }
};

template <class Config>
DEVICE void run(const Scans<Config>& scans, const Scratch<Config>& scratch) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  run_own_pass(scans, gridDim.x / 2, [&](auto pass, const Call<Config>& call, u32 index) {
    Scan<Config, decltype(pass)::kValue>(call, scratch, index).run();
  });
}

}  // namespace gdn::kda::scan
