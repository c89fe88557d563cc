// Up to 128 tokens of recurrent attention (decay.cuh) on wgmma, reading and writing the state once
// (9.0). finish.cuh makes the context from the partial sums of Q rho and Q Q^T that this leaves.
//
// A block owns 128 columns of a run of channels (sweep.cuh), and goes through the run in steps of
// 64 channels.
//
//     warps 0-7    consumers   load rho^T into registers, 64 columns for each warpgroup, and do
//                              context^T += rho^T Q^T  and  rho^T = d^n rho^T + (d^(n - s) V)^T Q
//     warps 8-11   producers   split Q into limbs in shared memory, and add up Q Q^T; the blocks
//                              that share these channels take turns at its steps
//
//     barrier   arrivals               waited on by
//     full      each producer thread   the consumers, and the producers on their turn at Q Q^T
//     empty     every thread           the producers
//     named 1   the consumers          the consumers, while they stage V at the start
//
// The state is held transposed, which makes it a register operand of wgmma, so it never passes
// through shared memory. Both roles prefetch into L2 to shorten their own loads.
//
// Every operand is split into kLimbs bfloat16 limbs (common/exact.cuh). Two limbs keep 16 bits of
// mantissa, and turn each product into three. Sums and the state are float32.
#pragma once

#include "common/exact.cuh"
#include "common/packed.cuh"
#include "common/ring.cuh"
#include "common/tile.cuh"
#include "ptx/barrier.cuh"
#include "ptx/registers.cuh"
#include "ptx/tma.cuh"
#include "recurrent/sweep.cuh"

namespace recurrent::fused_chunk {

using common::Tile;
using ptx::Accumulator;

constexpr int kTokens = 128, kColumns = 128, kStep = 64, kStages = 2;
constexpr int kConsumerThreads = 256, kThreads = kConsumerThreads + 128;
constexpr int kStepsAhead = 2;  // how far ahead the state is prefetched

template <class Config>
using Job = Slab<Sweep<Config>, kColumns>;

template <class Config>
struct Shared {
  Tile queries[kStages][Config::kLimbs][2];  // [token, channel]
  Tile values[2][Config::kLimbs][2];         // [column, token], for each warpgroup
  float to_end[kTokens];                     // d^(n - s)
  common::BarrierRing<kStages> full, empty;
};

// Calls product(i, j) for the pairs of limbs whose product is no smaller than the last limb.
template <int kLimbs, class Product>
DEVICE void each_pair(Product product) {
#pragma unroll
  for (int i = 0; i < kLimbs * kLimbs; ++i) {
    if (i / kLimbs + i % kLimbs < kLimbs) product(i / kLimbs, i % kLimbs);
  }
}

// `blocks` hold a part of `matrix`, transposed. Calls visit(address in `matrix`, first, second) for
// each pair of the lane's elements. A lane's two rows of a block stand for neighbouring columns of
// `matrix`, so that eight lanes cover 64 contiguous bytes.
template <int kBlocks, class Element, class Visit>
DEVICE void each_transposed(Accumulator (&blocks)[kBlocks], View<Element, 2> matrix, int rows,
                            int column, Visit visit) {
  const int top = common::fragment_column(0);
  Element* address = matrix[top].data + column;
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) {
    const int j = i / 4, e = i % 2 + i % 4 / 2 * 4, row = 8 * (i / 2) + i % 2;
    if (row < rows - top) visit(address, blocks[j].value[e], blocks[j].value[e + 2]);
    ptx::walk(address, (i % 2 ? 7 : 1) * matrix.stride[0]);
  }
}

template <int kBlocks, class Element>
DEVICE void load_transposed(Accumulator (&blocks)[kBlocks], View<const Element, 2> matrix, int rows,
                            int column) {
#pragma unroll
  for (Accumulator& block : blocks) block = {};
  each_transposed(blocks, matrix, rows, column,
                  [](const Element* address, float& first, float& second) {
                    const auto pair = *reinterpret_cast<const common::Vector<Element, 2>*>(address);
                    first = common::widen(pair.at[0]);
                    second = common::widen(pair.at[1]);
                  });
}

template <int kBlocks>
DEVICE void store_transposed(Accumulator (&blocks)[kBlocks], View<float, 2> matrix, int rows,
                             int column) {
  each_transposed(blocks, matrix, rows, column, [](float* address, float first, float second) {
    *reinterpret_cast<common::Vector<float, 2>*>(address) = {first, second};
  });
}

template <class Config>
DEVICE void prefetch_state(const Job<Config>& job, int step) {
  const int l = step * kStep + threadIdx.x / 4;
  if (job.call.state_in.data && threadIdx.x % 4 == 0 && l < job.channels) {
    const int columns = min(kColumns, job.call.columns - job.first_column);
    ptx::prefetch_to_l2(job.state_in()[l].data + job.first_column, 4 * columns);
  }
}

// Writes (d^(n - s) V)^T to shared memory, as limbs.
template <class Config>
DEVICE void stage_values(const Job<Config>& job, Shared<Config>& shared, int warp, int column) {
  const auto& call = job.call;
  Accumulator values[kTokens / 16];
  load_transposed(values, call.value[job.batch][job.head], column < call.columns ? call.tokens : 0,
                  column);
  if (threadIdx.x < kTokens) {
    shared.to_end[threadIdx.x] = call.decay.power(job.head, call.tokens - int(threadIdx.x));
  }
  ptx::sync_threads<1, kConsumerThreads>();
#pragma unroll
  for (int j = 0; j < kTokens / 16; ++j) {
    Accumulator block = common::make_block([&](int e) {
      return values[j].value[e] * shared.to_end[16 * j + common::fragment_column(e)];
    });
#pragma unroll
    for (auto& limb : shared.values[warp / 4]) {
      limb[j / 4].store(warp % 4, j % 4, common::peel_block(block));
    }
  }
  ptx::fence_async_proxy();
  ptx::sync_threads<1, kConsumerThreads>();
}

template <class Config>
DEVICE void consume(const Job<Config>& job, Shared<Config>& shared, int warp) {
  const auto& call = job.call;
  const int column = job.first_column + 16 * warp + 2 * (lane() / 4);
  const bool inside = column < call.columns;
  const int loaded = inside && call.state_in.data ? job.channels : 0;
  const int stored = inside && call.state_out.data ? job.channels : 0;
  for (int step = 0; step < kStepsAhead; ++step) prefetch_state(job, step);
  auto part = job.part();
  // Computes the address here. Otherwise its three indices would stay in registers during the loop.
  ptx::walk(part.data, 0);
  stage_values(job, shared, warp, column);
  const float chunk_decay = shared.to_end[0];

  Accumulator context[kTokens / 16] = {}, state[4];
  load_transposed(state, job.state_in(), loaded, column);
  for (int step = 0, l = 0; l < job.channels; ++step, l += kStep) {
    const u64 queries = shared.queries[step % kStages][0]->descriptor();
    // The warp's index is read again in each step. Otherwise the compiler would hoist all 16
    // descriptors of the values out of the loop and keep them in registers.
    const u64 values = shared.values[common::warp() / 4][0]->descriptor();
    prefetch_state(job, step + kStepsAhead);
    // The update is summed apart from the state and added afterwards. Tensor cores truncate as they
    // add, so accumulating onto the state would shrink it a little with every chunk.
    Accumulator next[4] = {};
    shared.full.wait(step);
    ptx::pin(next);
    ptx::wgmma_fence();
    each_pair<Config::kLimbs>([&](int left, int right) {
#pragma unroll
      for (int j = 0; j < kTokens / 16; ++j) {
        ptx::wgmma_nt<BFloat16, true, false, true>(next, values + Tile::column_step(8 * left + j),
                                                   queries + Tile::row_step(8 * right + j));
      }
    });
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(next);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      next[i / 8].value[i % 8] += chunk_decay * state[i / 8].value[i % 8];
    store_transposed(next, job.state_out().from(l), stored - l, column);

    ptx::Operand limbs[4 * Config::kLimbs];
#pragma unroll
    for (int i = 0; i < 4 * Config::kLimbs; ++i) limbs[i] = common::peel_block(state[i % 4]);
    ptx::pin(limbs);
    load_transposed(state, job.state_in().from(l + kStep), loaded - l - kStep, column);
    ptx::pin(context);
    ptx::wgmma_fence();
    each_pair<Config::kLimbs>([&](int left, int right) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        ptx::wgmma<BFloat16, true, false>(context, limbs[4 * left + j],
                                          queries + Tile::column_step(8 * right + j));
      }
    });
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(context);
    ptx::arrive(shared.empty[step]);
  }
  store_transposed(context, part, inside ? call.tokens : 0, column);
}

// Splits one step of Q into limbs in shared memory. A thread takes a vector of eight channels from
// every 16th token, four tokens at a time.
template <class Config>
DEVICE void stage_queries(const Job<Config>& job, Shared<Config>& shared, int step) {
  using Vector = common::Packed<typename Config::Element, 8>;
  const int thread = threadIdx.x - kConsumerThreads, p = thread % 8, tokens = job.call.tokens;
  const int first = job.first_channel + step * kStep, end = job.first_channel + job.channels;
  const auto query = job.call.query[job.batch][job.head];
  if (const int ahead = first + kStep; thread < tokens && ahead < end) {
    ptx::prefetch_to_l2(query[thread].data + ahead, sizeof(Vector) / 8 * min(kStep, end - ahead));
  }
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    Vector vectors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int t = 64 * half + 16 * i + thread / 8;
      vectors[i] = Vector::template load<true>(query[t], first + 8 * p, t < tokens ? end : 0);
    }
    shared.empty.wait_for_predecessor(step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Accumulator rest = common::make_block([&](int e) { return vectors[i][e]; });
#pragma unroll
      for (auto& limb : shared.queries[step % kStages]) {
        const ptx::Operand x = common::peel_block(rest);
        limb[half].vector(16 * i + thread / 8, p) = {x.pair[0], x.pair[1], x.pair[2], x.pair[3]};
      }
    }
  }
  ptx::fence_async_proxy();
  ptx::arrive(shared.full[step]);
}

template <int kBlocks>
DEVICE void store_dots(const Accumulator (&blocks)[kBlocks], View<float, 2> dots, int top,
                       int rows) {
#pragma unroll
  for (int i = 0; i < 8 * kBlocks; i += 2) {
    const int t = top + common::fragment_row(i % 8),
              s = i / 8 * 16 + common::fragment_column(i % 8);
    const float* pair = blocks[i / 8].value + i % 8;
    if (t < rows)
      *reinterpret_cast<common::Vector<float, 2>*>(dots[t].data + s) = {pair[0], pair[1]};
  }
}

template <class Config>
DEVICE void produce(const Job<Config>& job, Shared<Config>& shared, int warp) {
  // Rows 0 to 63 and 64 to 127 of Q Q^T, each as far as the diagonal.
  Accumulator early[4] = {}, late[8] = {};
  for (int step = 0; step * kStep < job.channels; ++step) {
    stage_queries(job, shared, step);
    if (step % job.slabs == job.slab) {
      const u64 queries = shared.queries[step % kStages][0]->descriptor();
      shared.full.wait(step);
      ptx::pin(early);
      ptx::pin(late);
      ptx::wgmma_fence();
      each_pair<Config::kLimbs>([&](int left, int right) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const u64 rows = queries + Tile::column_step(8 * left + j);
          const u64 columns = queries + Tile::column_step(8 * right + j);
          ptx::wgmma_nt<BFloat16, true>(early, rows, columns);
          ptx::wgmma_nt<BFloat16, true>(late, rows + Tile::row_step(4), columns);
        }
      });
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(early);
      ptx::pin(late);
    }
    ptx::arrive(shared.empty[step]);
  }
  const auto dots = job.call.dots[job.split * job.slabs + job.slab][job.batch][job.head];
  store_dots(early, dots, 16 * warp, job.call.tokens);
  store_dots(late, dots, 64 + 16 * warp, job.call.tokens);
}

template <class Config>
DEVICE void run(const Sweep<Config>& call) {
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const int warp = common::warp();
  if (threadIdx.x < kStages) {
    ptx::mbarrier_init(shared.full[threadIdx.x], kThreads - kConsumerThreads);
    ptx::mbarrier_init(shared.empty[threadIdx.x], kThreads);
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (warp < kConsumerThreads / 32) {
    ptx::grow_registers<176>();
    consume(Job<Config>(call), shared, warp);
  } else {
    ptx::shrink_registers<152>();
    produce(Job<Config>(call), shared, warp - kConsumerThreads / 32);
  }
}

}  // namespace recurrent::fused_chunk
