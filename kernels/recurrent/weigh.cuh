// Adds up parts and scales each row by a power of the head's decay:
//
//     out[b][h][r] = d_h^ramp(r) * sum over parts of x[part][b][h][r]
//
// If `out` has only one head, the heads are added up too. This one kernel decays operands, finishes
// split products, copies, converts and, with no parts, clears. A thread owns one quad of the
// result or, in a large one, a few of one row, which share the cost of its power. Sums are float32.
#pragma once

#include "recurrent/decay.cuh"

namespace recurrent::weigh {

constexpr int kThreads = 256;

template <class Config>
struct Call {
  View<const typename Config::Source, 5> x;  // [part, batch, head, row, column]
  View<typename Config::Target, 4> out;
  Decay decay;
  Ramp ramp;
  int parts, heads_in_each, batches, heads, rows, columns;
  int threads_each;  // of a row
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x, line = index / call.threads_each;
  const u32 matrix = line / call.rows;
  const int thread = index - line * call.threads_each, row = line - u64(matrix) * call.rows;
  const int head = matrix % call.heads, batch = matrix / call.heads;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (batch >= call.batches) return;
  const float first_weight = call.decay.power(head, call.ramp(row));
#pragma unroll 1
  for (int first = 4 * thread; first < call.columns; first += 4 * call.threads_each) {
    Quad total = {};
    for (int h = head; h < head + call.heads_in_each; ++h) {
      Quad sum = {};
#pragma unroll 4
      for (int part = 0; part < call.parts; ++part) {
        add_scaled(sum, 1.f, common::load_quad(call.x[part][batch][h][row], first, call.columns));
      }
      add_scaled(total, h == head ? first_weight : call.decay.power(h, call.ramp(row)), sum);
    }
    common::store_rounded(call.out[batch][head][row], first, call.columns, total);
  }
}

}  // namespace recurrent::weigh
