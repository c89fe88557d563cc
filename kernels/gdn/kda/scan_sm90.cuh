// The passes of chunk.cuh on wgmma and TMA, in chunks of 64 tokens, for bfloat16 heads of 128. The
// two passes of the backward pass share a launch, so that they run side by side.
//
// A cluster of two blocks owns one head of one sequence or piece, and each block 64 of its value
// columns. Both need the same chunks, so each loads half of them for both.
//
//     warps 0-3   consumer   holds S or dS transposed, 16 columns a warp, and walks the chunks
//     warp 4      producer   loads the chunks and V or dO, and stores O or dV
//
//     barrier   arrivals                                                      waited on by
//     full      producer + bytes of the chunk and of its input                consumer
//     empty     each consumer warp of both blocks, once its result has        producer
//               replaced the input
//
// As in sm90/chain.cuh, each result of the serial chain is the next product's register operand:
//
//     recall  S^T Kin^T   ->   solve, with G   ->   write  S^T += (...) Kout   ->   round S^T
#pragma once

#include "common/ring.cuh"
#include "gdn/kda/chunk.cuh"
#include "gdn/pieces.cuh"
#include "gdn/segments/slab.cuh"
#include "gdn/sm90/window.cuh"
#include "ptx/barrier.cuh"
#include "ptx/pdl.cuh"

namespace gdn::kda::scan_sm90 {

using common::finish;
using common::Operand;
using common::round_blocks;

constexpr int kBlocks = 2;
constexpr u16 kBothBlocks = 0b11;
constexpr int kColumns = 64, kConsumerWarps = 4, kThreads = 32 * (kConsumerWarps + 1);
constexpr int kStages = 3;

struct Schedule {
  Pieces pieces;
  int reverse_blocks;
  // If set, the launch runs beside the previous one, and waits for it only before it ends.
  int concurrent;
};

template <class Config, Pass kPass>
struct Job : PieceJob<Config, kColumns, kPass == Pass::kTransitions> {
  DEVICE Job(const Call<Config>& call, const Pieces& pieces, u32 block)
      : Job::PieceJob(call, pieces, Job::id_of(call, pieces, block / kBlocks),
                      block % kBlocks * kColumns) {
    this->cut(pieces.begin_of(this->piece), pieces.end_of(this->piece));
  }
};

template <class Config>
struct Shared {
  common::Tile inputs[kStages];  // V or dO, overwritten by O or dV
  PreparedChunk<Config> prepared[kStages];
  common::ClusterRing<kStages> full, empty;
};

DEVICE int rank() { return blockIdx.x % kBlocks; }

struct TensorMaps {
  ptx::TensorMap v, grad_out, result;  // the result is O or dV
};

// A job's chunks, in the order of its pass.
template <class Config, Pass kPass>
struct Walk {
  const Job<Config, kPass> job;
  const Scratch<Config>& scratch;
  const int chunks = ceil_div(job.length, kSegment);
  const i64 first_entry =
      scratch.first_entry(job) + i64(job.skipped / kSegment) * job.call.value_heads;

  DEVICE int chunk_at(int step) const { return kPass == Pass::kReverse ? chunks - 1 - step : step; }
  DEVICE i64 entry_at(int step) const {
    return first_entry + i64(chunk_at(step)) * job.call.value_heads;
  }
};

using Triangle = SquareColumns<kChunks>;
constexpr int kTriangleBytes = kPairs * 512;

// Loads every other column of the blocks on and below the diagonal. Those above it stay zero.
DEVICE void load_triangle(Triangle& target, const Triangle& source, ptx::Mbarrier& full) {
#pragma unroll
  for (int row = 0; row < 2 * kChunks; row += 2) {
    const int column = row + rank(), bytes = (2 * kChunks - row) * Triangle::kNextRows;
    ptx::multicast_bytes(target.stored[column][row], source.stored[column][row], bytes, full,
                         kBothBlocks);
  }
}

template <class Config, Pass kPass>
DEVICE void produce(const Walk<Config, kPass>& walk, const TensorMaps& maps) {
  using Chunk = PreparedChunk<Config>;
  constexpr int kTriangles = 1 + kReadsQueries<kPass>;
  // Of all that lies between G and P.
  constexpr int kBytes =
      sizeof(Chunk) - Chunk::template kUnusedBytes<kPass> - kTriangles * sizeof(Triangle);
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const auto& job = walk.job;
  const ptx::TensorMap& input = kPass == Pass::kReverse ? maps.grad_out : maps.v;
  const auto window = [&](int step) {
    const int first = kSegment * walk.chunk_at(step);
    return sm90::window(job.batch, job.first_token + first, job.length - first, job.head,
                        job.first_column);
  };
  const auto chunk = [&](int step) -> const Chunk& {
    return walk.scratch.prepared[walk.entry_at(step)][0];
  };
  const auto own_half = [](const Chunk& whole) {
    return (char*)&whole.key_in + rank() * (kBytes / kBlocks);
  };
#pragma unroll 1
  for (int step = 0; step < walk.chunks + kStages; ++step) {
    const int slot = step % kStages;
    const bool loads = step < walk.chunks;
    shared.empty.wait_for_predecessor(step);
    if (loads) {
      ptx::arrive_expecting(shared.full[step],
                            kBytes + kTriangles * kTriangleBytes + sizeof(common::Tile));
      Chunk& target = shared.prepared[slot];
      ptx::multicast_bytes(own_half(target), own_half(chunk(step)), kBytes / kBlocks,
                           shared.full[step], kBothBlocks);
      load_triangle(target.g, chunk(step).g, shared.full[step]);
      if (kTriangles == 2) load_triangle(target.p, chunk(step).p, shared.full[step]);
    }
    if (kReadsQueries<kPass> && Config::kTiledOutput && step >= kStages) {
      ptx::fence_async_proxy();
      ptx::store_box(maps.result, window(step - kStages), &shared.inputs[slot]);
      ptx::wait_stores_read();
    }
    if (loads) {
      const ptx::Coordinates corner =
          job.is_linear_part ? sm90::window(0, 0, 0, 0, 0) : window(step);
      sm90::load_window(shared.inputs[slot], input, corner, shared.full[step]);
    }
  }
}

template <class Config, Pass kPass>
class Consumer {
  using Block = typename Config::Block;
  static constexpr bool kReverse = kPass == Pass::kReverse;
  static constexpr bool kSaves = kReverse || kPass == Pass::kErrors;

  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  const Walk<Config, kPass>& walk;
  const Job<Config, kPass>& job = walk.job;
  const int warp = common::warp(), slab = job.first_column / 16 + warp;
  Accumulator state[kKeyBlocks<Config>] = {};

 public:
  DEVICE explicit Consumer(const Walk<Config, kPass>& walk) : walk(walk) {}

  DEVICE void run() {
    each_state_element<Config, false>(state, job.initial_state(), slab,
                                      [](float stored, float& held) { held = stored; });
    if (job.is_linear_part) start_from_identity();
#pragma unroll 1
    for (int step = 0; step < walk.chunks; ++step) {
      advance(step, shared.prepared[u32(step) % kStages], shared.inputs[u32(step) % kStages]);
      __syncwarp();
      ptx::arrive(shared.empty[step], lane() == 0);
      ptx::arrive_at(rank() ^ 1, shared.empty[step], lane() == 0);
    }
    each_state_element<Config, false>(state, job.final_state(kReverse), slab,
                                      [](float& stored, float held) { stored = held; });
  }

 private:
  DEVICE void start_from_identity() {
#pragma unroll
    for (int i = 0; i < kKeyBlocks<Config>; ++i) {
      state[i] = make_block([&](int e) {
        return float(i == slab && channel_at(fragment_column(e)) == fragment_row(e));
      });
    }
  }

  DEVICE void advance(int step, const PreparedChunk<Config>& prepared, common::Tile& tile) {
    const auto full = shared.full.try_wait(step);
    Operand rounded_state[kKeyBlocks<Config>], input[kChunks], delta[kChunks];
    round_blocks<BFloat16>(rounded_state, [&](int i, int e) { return state[i].value[e]; });
    full.wait();

    Accumulator x[kChunks], output[kChunks];  // x becomes E^T or Z^T
    start_product<false, false>(x, rounded_state, kReverse ? prepared.key_out : prepared.key_in);
    ColumnValues beta[kChunks];
    Accumulator values[kChunks];
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      input[j] = tile.load_transposed(j, warp);
      beta[j] = prepared.beta.for_block(j);
      values[j] = Block{input[j]}.widened();
    }
    if constexpr (kReverse) {
      ptx::pin(input);
      start_product<true>(x, input, prepared.p);
    }
    if constexpr (kSaves) save_checkpoint(step, rounded_state);

    finish<0>(x);
    // v and what the state recalls may nearly cancel, so they are added before they are rounded.
    if constexpr (!kReverse) {
#pragma unroll
      for (int j = 0; j < kChunks; ++j) x[j] = plus(x[j], values[j]);
      ptx::pin(x);
    }
    const auto times_beta = [&](int j, int e) { return beta[j](e) * x[j].value[e]; };
    round_blocks<BFloat16>(delta, times_beta);
    start_product<kReverse>(x, delta, prepared.g);
    if constexpr (kPass == Pass::kOutput)
      start_product<false, false>(output, rounded_state, prepared.query_in);
#pragma unroll
    for (int i = 0; i < kKeyBlocks<Config>; ++i)
      state[i] = scale_columns(state[i], prepared.decay.for_block(i));
    ptx::pin(state);
    if constexpr (kReverse) start_product<true>(state, input, prepared.query_in);

    finish<kReadsQueries<kPass>>(x);
    round_blocks<BFloat16>(delta, times_beta);
    if constexpr (kPass == Pass::kOutput) start_product<false>(output, delta, prepared.p);
    start_product<true>(state, delta, kReverse ? prepared.key_in : prepared.key_out);

    if constexpr (kPass == Pass::kOutput) {
      finish<1>(output);
      Operand rounded[kChunks];
      round_blocks<BFloat16>(rounded, [&](int j, int e) { return output[j].value[e]; });
      store_result(step, rounded, tile);
    } else if constexpr (kSaves) {
      save_tokens(step, x, input);
      if constexpr (kReverse) store_result(step, delta, tile);
    }
    finish<0>(state);
  }

  DEVICE Slab<Config>& saved_at(int step) const {
    return walk.scratch.saved[walk.entry_at(step)].slabs[slab];
  }

  DEVICE void save_checkpoint(int step, const Operand (&rounded_state)[kKeyBlocks<Config>]) const {
    auto& checkpoints = saved_at(step).checkpoints;
#pragma unroll
    for (int i = 0; i < kKeyBlocks<Config>; ++i)
      (kReverse ? checkpoints[i].grad_state : checkpoints[i].state).store({rounded_state[i]});
  }

  DEVICE void save_tokens(int step, const Accumulator (&x)[kChunks],
                          const Operand (&input)[kChunks]) const {
    auto& tokens = saved_at(step).tokens;
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      (kReverse ? tokens.z : tokens.e)[j].store(Block::of(x[j]).transposed());
      if constexpr (kReverse) tokens.grad[j].store(Block{input[j]}.transposed());
    }
  }

  // Leaves O or dV to the producer or, if TMA cannot store it, stores it element by element.
  DEVICE void store_result(int step, const Operand (&result)[kChunks], common::Tile& tile) const {
    if constexpr (Config::kTiledOutput) {
#pragma unroll
      for (int j = 0; j < kChunks; ++j) tile.store_transposed(j, warp, result[j]);
    } else {
      const int first = kSegment * walk.chunk_at(step);
      const auto out = job.out().from(first);
#pragma unroll
      for (int n = 0; n < 8 * kChunks; ++n) {
        const int j = n / 8, e = n % 8, t = 16 * j + fragment_column(e);
        out[t].store_if(t < job.length - first, 16 * slab + fragment_row(e),
                        common::widen_element<BFloat16>(result[j], e));
      }
    }
  }
};

template <class Config>
DEVICE void run(const Scans<Config>& scans, const Scratch<Config>& scratch, const TensorMaps& maps,
                const Schedule& schedule) {
  auto& shared = ptx::shared_memory<Shared<Config>>();
  if (threadIdx.x < kStages) {
    ptx::mbarrier_init(shared.full[threadIdx.x], 1);
    ptx::mbarrier_init(shared.empty[threadIdx.x], kBlocks * kConsumerWarps);
    ptx::fence_mbarrier_init();
  }
  for (auto& prepared : shared.prepared) {
    for (int n = threadIdx.x; n < int(sizeof(Triangle) / sizeof(common::Quad)); n += kThreads)
      reinterpret_cast<common::Quad*>(&prepared.g)[n] =
          reinterpret_cast<common::Quad*>(&prepared.p)[n] = {};
  }
  ptx::fence_async_proxy();
  __syncthreads();
  ptx::cluster_sync();
  schedule.concurrent ? ptx::run_beside_previous_kernel() : ptx::wait_for_previous_kernel();
  if (!Config::kTransitions) ptx::allow_next_kernel();  // a join would start on too few SMs
  const auto scan = [&](auto tag, const Call<Config>& call, u32 block) {
    constexpr Pass kPass = decltype(tag)::kValue;
    const Walk<Config, kPass> walk{Job<Config, kPass>(call, schedule.pieces, block), scratch};
    if (common::warp() < kConsumerWarps) {
      Consumer(walk).run();
    } else if (ptx::is_elected()) {
      produce(walk, maps);
    }
  };
  if constexpr (Config::kTransitions) {
    scan(PassTag<Pass::kTransitions>{}, scans.calls[0], blockIdx.x);
  } else {
    run_own_pass(scans, schedule.reverse_blocks, scan);
  }
  // Neither block may exit while the other can still access its shared memory.
  __syncwarp();
  ptx::cluster_sync();
  ptx::outlast_previous_kernel();
}

}  // namespace gdn::kda::scan_sm90
