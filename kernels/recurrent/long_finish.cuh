// Computes the context from the parts that long_sweep.cuh has left (long_parts.cuh). In a chunk:
//
//     context^T = d^t (sum of the parts of (Q rho)^T) + V^T P^T          P as in mask.cuh
//
// A block owns one slab of one chunk. Each warp makes 16 rows of P, and after a block barrier 16
// columns of the context. Sums are float32, and P and the context are rounded once.
#pragma once

#include "ptx/mma.cuh"
#include "recurrent/long_parts.cuh"

namespace recurrent::long_finish {

using namespace long_parts;
using common::fragment_column;
using common::fragment_row;

constexpr int kThreads = 128;

struct Call {
  Parts parts;
  View<const BFloat16, 4> value;  // [batch, head, column, token]
  View<BFloat16, 4> context;
  Decay decay;
  int heads, tokens, columns, splits;
};

struct Shared {
  alignas(16) ptx::Operand p[4][4][32];  // [block row, block column, lane]
  float powers[kTokens];
};

DEVICE void add_parts(View<Part, 1> parts, int splits, int warp, Sums& sums, int blocks = 4) {
#pragma unroll 2
  for (int split = 0; split < splits; ++split) parts[split].add_to(warp, sums, blocks);
}

DEVICE void run(const Call& call) {
  auto& shared = ptx::shared_memory<Shared>();
  const u32 slabs = ceil_div(call.columns, kColumns), chunks = ceil_div(call.tokens, kTokens);
  const int slab = blockIdx.x % slabs, chunk = blockIdx.x / slabs % chunks;
  const int head = blockIdx.x / slabs / chunks % call.heads,
            batch = blockIdx.x / slabs / chunks / call.heads;
  const int warp = common::warp(), first_token = chunk * kTokens;
  const int first_column = slab * kColumns + 16 * warp;
  const auto parts = call.parts[batch][head][chunk];
  const auto value = call.value[batch][head];
  const auto context = call.context[batch][head];
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (threadIdx.x < kTokens) shared.powers[threadIdx.x] = call.decay.power(head, threadIdx.x);

  Sums dots = {};
  add_parts(parts[slabs], call.splits, warp, dots, lower_blocks(warp));
  __syncthreads();
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    shared.p[warp][j][lane()] = common::round_block<BFloat16>(common::make_block([&](int e) {
      const int gap = 16 * (warp - j) + fragment_row(e) - fragment_column(e);
      return gap > 0 ? dots[j].value[e] * shared.powers[gap] : 0.f;
    }));
  }

  Sums sums = {};
  add_parts(parts[slab], call.splits, warp, sums);
  ptx::Operand values[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    values[j] = common::round_block<BFloat16>(common::make_block([&](int e) {
      const int column = min(first_column + fragment_row(e), call.columns - 1);
      return value[column].load_padded(first_token + 16 * j + fragment_column(e), call.tokens);
    }));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    auto sum = common::make_block(
        [&](int e) { return sums[i].value[e] * shared.powers[16 * i + fragment_column(e)]; });
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      // Swapping two pairs turns rows of P into the columns of a right operand, P^T.
      const ptx::Operand p = shared.p[i][j][lane()];
      sum = ptx::mma<BFloat16>(values[j], {{p.pair[0], p.pair[2], p.pair[1], p.pair[3]}}, sum);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int column = first_column + fragment_row(e),
                t = first_token + 16 * i + fragment_column(e);
      context[column].store_if(column < call.columns && t < call.tokens, t, sum.value[e]);
    }
  }
}

}  // namespace recurrent::long_finish
