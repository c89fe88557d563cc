// Finds the initial state of each piece of a split sequence.
//
// The rule is affine in the state: a piece turns S into A S + B. Pass::kTransitions of chunk_mma
// has found B by starting from zero, and A by starting from the identity with V = 0.
//
// A block owns eight value columns of one head and walks the pieces in order. Each lane holds four
// rows. For A S, each warp multiplies 16 of A's columns into partial sums for all eight value
// columns. After a block barrier, warp w adds up the partial sums of value column w. All arithmetic
// is float32.
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared.cuh"

namespace gdn::join_pieces {

using common::Quad;

constexpr int kSize = 128, kWarps = 8, kThreads = 32 * kWarps;
constexpr int kColumns = kWarps, kTerms = kSize / kWarps;

// A state, stored [value, key].
struct Matrix {
  Quad columns[kSize][kSize / 4];
};

struct Call {
  const Matrix* transitions;  // [sequence, piece except the last, B then A, head]
  Matrix* starts;             // [sequence, piece, head]; that of piece 0 is an input
  int heads, pieces;
};

struct Shared {
  Quad state[kColumns][32];
  Quad partials[kWarps][kColumns][32];
};

DEVICE void multiply(Shared& shared, const Quad (&linear)[kTerms], int warp) {
#pragma unroll 2
  for (int column = 0; column < kColumns; ++column) {
    Quad sum = {};
#pragma unroll
    for (int n = 0; n < kTerms; ++n) {
      const float x = shared.state[column][kTerms / 4 * warp + n / 4].at[n % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.at[i] = fmaf(linear[n].at[i], x, sum.at[i]);
    }
    shared.partials[warp][column][common::lane()] = sum;
  }
}

DEVICE void run(const Call& call) {
  constexpr int kSlabs = kSize / kColumns;
  Shared& shared = ptx::shared_memory<Shared>();
  const int lane = common::lane(), warp = threadIdx.x / 32;
  const int column = blockIdx.x % kSlabs * kColumns + warp, head = blockIdx.x / kSlabs % call.heads;
  const i64 sequence = blockIdx.x / kSlabs / call.heads;
  const Matrix* transition =
      call.transitions + sequence * 2 * (call.pieces - 1) * call.heads + head;
  Matrix* start = call.starts + sequence * call.pieces * call.heads + head;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  Quad state = start->columns[column][lane];
  for (int piece = 1; piece < call.pieces; ++piece, transition += 2 * call.heads) {
    Quad linear[kTerms];
#pragma unroll
    for (int n = 0; n < kTerms; ++n)
      linear[n] = transition[call.heads].columns[kTerms * warp + n][lane];
    shared.state[warp][lane] = state;
    state = transition->columns[column][lane];
    __syncthreads();
    multiply(shared, linear, warp);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kWarps; ++i)
      state.at[i % 4] += shared.partials[i / 4][warp][lane].at[i % 4];
    start += call.heads;
    start->columns[column][lane] = state;
  }
}

}  // namespace gdn::join_pieces
