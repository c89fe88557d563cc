// Finds the state with which each piece of a split sequence starts.
//
// The rule is affine in the state: a piece turns S into A S + B. Pass::kTransitions of chunk_mma
// has found B, by starting from zero, and A, by starting from the identity with no values.
//
// A block owns eight value columns of one head and walks the pieces. A lane has four rows. In the
// product a warp takes 16 of A's columns, and in the sum of those one of the block's own. All
// arithmetic is float32.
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
  const Matrix* transitions;  // [sequence, piece but the last, B and A, head]
  Matrix* starts;             // [sequence, piece, head]; the first piece's is given
  int heads, pieces;
};

struct Shared {
  Quad state[kColumns][32];
  Quad parts[kWarps][kColumns][32];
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
    shared.parts[warp][column][common::lane()] = sum;
  }
}

DEVICE void run(const Call& call) {
  constexpr int kSlabs = kSize / kColumns;
  Shared& shared = ptx::shared_memory<Shared>();
  const int lane = common::lane(), warp = threadIdx.x / 32;
  const int column = blockIdx.x % kSlabs * kColumns + warp, head = blockIdx.x / kSlabs % call.heads;
  const i64 sequence = blockIdx.x / kSlabs / call.heads;
  const Matrix* map = call.transitions + sequence * 2 * (call.pieces - 1) * call.heads + head;
  Matrix* start = call.starts + sequence * call.pieces * call.heads + head;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  Quad state = start->columns[column][lane];
  for (int piece = 1; piece < call.pieces; ++piece, map += 2 * call.heads) {
    Quad linear[kTerms];
#pragma unroll
    for (int n = 0; n < kTerms; ++n) linear[n] = map[call.heads].columns[kTerms * warp + n][lane];
    shared.state[warp][lane] = state;
    state = map->columns[column][lane];
    __syncthreads();
    multiply(shared, linear, warp);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kWarps; ++i)
      state.at[i % 4] += shared.parts[i / 4][warp][lane].at[i % 4];
    start += call.heads;
    start->columns[column][lane] = state;
  }
}

}  // namespace gdn::join_pieces
