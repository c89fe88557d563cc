// Any number of bfloat16 tokens of recurrent attention (decay.cuh), on a state that stays in
// registers (9.0). For each chunk of n <= 64 tokens:
//
//     part = (Q rho)^T          rho^T = d^n rho^T + (d^(n - s) V)^T Q
//
// A block owns 64 columns of a run of 512 channels (sweep.cuh). The state is held transposed, which
// makes it a register operand of wgmma. No copy of it is stored, so the chunks can be short, and
// Q Q^T costs little. long_finish.cuh makes the context from the parts (long_parts.cuh).
//
//     warps 0-3    consumers   the first 256 channels; they hand their sums to warps 4-7, and
//                              compute Q Q^T for the chunks c with c % slabs == slab
//     warps 4-7    consumers   the other 256; they add both sums and store the part
//     warps 8-9    weighers    decay V in place, a row for each thread
//     warps 10-11  producer    one thread loads a chunk into each stage
//
//     barrier   arrivals                       waited on by
//     full      the producer and TMA's bytes   the consumers and the weighers
//     weighed   each weigher thread            the consumers
//     handed    each thread of warps 0-3       warps 4-7
//     empty     each consumer warp             the producer
//     named 1   warps 0-3                      warps 0-3, before they overwrite their half of Q
//
// Sums are float32. The state and the weighed V are rounded to bfloat16 as operands.
#pragma once

#include "common/packed.cuh"
#include "common/ring.cuh"
#include "common/tile.cuh"
#include "ptx/barrier.cuh"
#include "ptx/registers.cuh"
#include "ptx/tma.cuh"
#include "recurrent/long_parts.cuh"
#include "recurrent/state_registers.cuh"
#include "recurrent/sweep.cuh"

namespace recurrent::long_sweep {

using namespace long_parts;
using common::Tile;

constexpr int kRun = 512, kStages = 3;
constexpr int kConsumerWarps = 8, kThreads = 32 * kConsumerWarps + 128;

struct Call {
  ptx::TensorMap query_map, value_map;
  View<const BFloat16, 4> query, value;  // for their strides by batch and head
  View<const float, 4> state_in;         // [batch, head, column, channel]; null for zeros
  View<float, 4> state_out;              // the same; null when unwanted
  Parts parts;
  Decay decay;
  int heads, tokens, channels, columns, splits;
  static constexpr int run = kRun;
};

using State = ptx::Accumulator[kRun / 2 / 16];  // a warp's 16 columns by 256 channels
using Job = Slab<Call, kColumns>;

struct Shared {
  struct Stage {
    Tile query[kRun / 64], value;  // [token, channel or column]
  } stages[kStages];
  common::Handover<kStages, kConsumerWarps> ring;
  common::BarrierRing<kStages> weighed, handed;
};

DEVICE void produce(const Job& job, Shared& shared) {
  const Call& call = job.call;
  for (int chunk = 0; chunk * kTokens < call.tokens; ++chunk) {
    auto& stage = shared.stages[u32(chunk) % kStages];
    auto& full = shared.ring.start_filling(chunk, sizeof(stage));
    // An axis whose stride is zero has only one entry in a map.
    const auto corner = [&](const auto& x, int first) -> ptx::Coordinates {
      return {{first, chunk * kTokens, 0, x.stride[1] ? job.head : 0, x.stride[0] ? job.batch : 0}};
    };
    ptx::load_box(&stage.value, call.value_map, corner(call.value, job.first_column), full);
#pragma unroll 1
    for (int i = 0; i < kRun / 64; ++i) {
      const auto first = corner(call.query, job.first_channel + 64 * i);
      ptx::load_box(&stage.query[i], call.query_map, first, full);
    }
  }
}

DEVICE void weigh_values(const Job& job, Shared& shared, int row) {
  using Vector = common::Packed<BFloat16, 8>;
  float weight;
  for (int chunk = 0, rest = job.call.tokens; rest > 0; ++chunk, rest -= kTokens) {
    if (chunk == 0 || rest < kTokens)
      weight = job.call.decay.power(job.head, min(rest, kTokens) - row);
    shared.ring.full.wait(chunk);
#pragma unroll 2
    for (int p = 0; p < 8; ++p) {
      Vector& stored = (Vector&)shared.stages[u32(chunk) % kStages].value.vector(row, p);
      stored = Vector::of([&, x = stored](int i) { return weight * x[i]; });
    }
    ptx::fence_async_proxy();
    ptx::arrive(shared.weighed[chunk]);
  }
}

DEVICE void store_dots(const Tile* query, Part& part, int warp) {
  const common::Steps q(query->descriptor());
  Sums dots;
  ptx::wgmma_fence();
  ptx::wgmma_nt<BFloat16, false>(dots, q + 0, q + 0);
#pragma unroll
  for (int j = 1; j < kRun / 16; ++j)
    ptx::wgmma_nt<BFloat16, true>(dots, q + Tile::column_step(j), q + Tile::column_step(j));
  ptx::wgmma_commit();
  common::finish<0>(dots);
  part.store(warp, dots, lower_blocks(warp));
}

// Issues recalled = rho^T Q^T. It takes 64 channels at a time, since the registers cannot hold all
// of the rounded state beside the state itself.
DEVICE void start_recall(Sums& recalled, const State& state, const Tile* query) {
#pragma unroll
  for (int i = 0; i < kRun / 2 / 64; ++i) {
    ptx::Operand rounded[4];
    if (i > 0) ptx::wgmma_wait<0>();
    common::round_blocks<BFloat16>(rounded,
                                   [&](int j, int e) { return state[4 * i + j].value[e]; });
    if (i == 0) {
      common::continue_product_nt<BFloat16, false>(recalled, rounded, query);
    } else {
      common::continue_product_nt<BFloat16, true>(recalled, rounded, query + i);
    }
  }
}

// Issues rho^T = decay rho^T + V^T Q, for a V that has been weighed.
DEVICE void start_update(State& state, float decay, const Tile& value, const Tile* query) {
#pragma unroll
  for (auto& block : state)
    block = common::make_block([&](int e) { return decay * block.value[e]; });
  const common::Steps v(value.descriptor()), q(query->descriptor());
  ptx::pin(state);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kTokens / 16; ++i)
    ptx::wgmma_nt<BFloat16, true, true, true>(state, v + Tile::row_step(i), q + Tile::row_step(i));
  ptx::wgmma_commit();
}

template <int kGroup>
DEVICE void consume(const Job& job, Shared& shared, int warp) {
  const Call& call = job.call;
  const int top = job.first_column + 16 * warp, left = job.first_channel + kGroup * kRun / 2;
  const auto own = [&](auto states) { return states[job.batch][job.head]; };
  State state = {};
  if (call.state_in.data)
    load_state(state, own(call.state_in), top, left, call.columns, call.channels);
  Part* parts = &call.parts[job.batch][job.head][0][job.slab][job.split];
  float decay;
  for (int chunk = 0, rest = call.tokens; rest > 0; ++chunk, rest -= kTokens) {
    if (chunk == 0 || rest < kTokens) decay = call.decay.power(job.head, min(rest, kTokens));
    auto& stage = shared.stages[u32(chunk) % kStages];
    shared.ring.full.wait(chunk);
    if (kGroup == 0 && u32(chunk) % job.slabs == job.slab) {
      Part& after_the_slabs = parts[(job.slabs - job.slab) * call.splits];
      store_dots(stage.query, after_the_slabs, warp);
    }
    const Tile* query = stage.query + kGroup * kRun / 128;
    Sums recalled;
    start_recall(recalled, state, query);
    shared.weighed.wait(chunk);
    start_update(state, decay, stage.value, query);
    common::finish<0>(state);
    ptx::pin(recalled);
    // No other shared memory is left for it, and the first half of Q has been used by then.
    Part& first_half = (Part&)stage.query;
    if constexpr (kGroup == 0) {
      ptx::sync_threads<1, 128>();
      first_half.store(warp, recalled);
      ptx::fence_async_proxy();
      ptx::arrive(shared.handed[chunk]);
    } else {
      shared.handed.wait(chunk);
      first_half.add_to(warp, recalled);
      // This must precede the release, which could otherwise overtake the loads of `first_half`.
      parts->store(warp, recalled);
    }
    shared.ring.release(chunk);
    ptx::walk(parts, call.parts.stride[2]);
  }
  if (call.state_out.data)
    store_state(state, own(call.state_out), top, left, call.columns, call.channels);
}

DEVICE void run(const Call& call) {
  auto& shared = ptx::shared_memory<Shared>();
  const int warp = common::warp();
  if (threadIdx.x == 0) {
    shared.ring.init();
    for (auto& barrier : shared.weighed.slot) ptx::mbarrier_init(barrier, kTokens);
    for (auto& barrier : shared.handed.slot) ptx::mbarrier_init(barrier, 128);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (warp < kConsumerWarps) {
    ptx::grow_registers<240>();
    if (warp < 4) {
      consume<0>(Job(call), shared, warp);
    } else {
      consume<1>(Job(call), shared, warp - 4);
    }
  } else {
    ptx::shrink_registers<24>();
    const int thread = threadIdx.x - 32 * kConsumerWarps;
    if (thread < kTokens) weigh_values(Job(call), shared, thread);
    if (thread == kTokens) produce(Job(call), shared);
  }
}

}  // namespace recurrent::long_sweep
