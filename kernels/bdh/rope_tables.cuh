// Lists each token's position and each pair's frequency, for the epilogues, and clears their
// counters (matmul/rows.cuh). A thread takes one of each.
#pragma once

#include "bdh/rope.cuh"
#include "ptx/pdl.cuh"

namespace bdh::rope_tables {

constexpr int kThreads = 256;

struct Call {
  Rope rope;
  i64* positions;  // [batch * token]
  u64* frequencies;
  u32* arrivals;
  int rows, tokens, pairs, counters;
};

DEVICE void run(const Call& call) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < call.rows) call.positions[i] = call.rope.positions[i / call.tokens] + i % call.tokens;
  if (i < call.pairs) call.frequencies[i] = call.rope.frequency(i);
  if (i < call.counters) call.arrivals[i] = 0;
}

}  // namespace bdh::rope_tables
