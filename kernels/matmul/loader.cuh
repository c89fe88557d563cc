// Loads operands of any strides from device memory into registers, one step of the sum at a time.
#pragma once

#include "common/packed.cuh"

namespace matmul {

// How an operand lies in memory; neighbouring threads follow the shorter stride.
enum Access {
  kVectors,     // terms are dense and aligned: one load for each vector
  kAlongTerms,  // element by element, with neighbouring threads along the terms
  kAlongRows,   // element by element, with neighbouring threads along the rows
};

// kThreads threads together hold kRows rows, each of kRowVectors vectors of kVectorTerms terms.
template <class Element, Access kAccess, int kRows, int kRowVectors, int kVectorTerms, int kThreads>
struct Loader {
  using Vector = common::Packed<Element, kVectorTerms>;
  static constexpr int kPerThread = kRows * kRowVectors / kThreads;
  Vector held[kPerThread];

  // Terms past the end read as zero. Rows past the end repeat the last row; their sums are dropped.
  DEVICE void fetch(common::View<const Element, 2> matrix, int rows, int first_term, int terms) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      held[i] = Vector::template load<kAccess == kVectors>(
          matrix[min(row(i), rows - 1)], first_term + vector(i) * kVectorTerms, terms);
    }
  }

  // Calls put(row, vector's index in the row, vector) for each vector that the thread holds.
  template <class Put>
  DEVICE void deliver(Put put) const {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) put(row(i), vector(i), held[i]);
  }

 private:
  DEVICE static u32 flat_index(int i) { return threadIdx.x % kThreads + i * kThreads; }
  DEVICE static int row(int i) {
    return kAccess == kAlongRows ? flat_index(i) % kRows : flat_index(i) / kRowVectors;
  }
  DEVICE static int vector(int i) {
    return kAccess == kAlongRows ? flat_index(i) / kRows : flat_index(i) % kRowVectors;
  }
};

// The main loop, double-buffered: the next step is fetched into registers while this one is
// multiplied. stage(buffer) then writes it to shared memory, and the step's one block barrier makes
// it visible to multiply(buffer).
template <class Tile, class LeftLoader, class RightLoader, class Stage, class Multiply>
DEVICE void run_steps(const Tile& tile, LeftLoader& left, RightLoader& right, Stage stage,
                      Multiply multiply) {
  const auto& call = tile.call;
  for (int step = -1; step < tile.steps; ++step) {
    const int next = step + 1;
    if (next < tile.steps) {
      left.fetch(tile.a(next), call.rows - tile.row, tile.term(next), call.terms);
      right.fetch(tile.b(next), call.columns - tile.column, tile.term(next), call.terms);
    }
    if (step >= 0) multiply(step % 2);
    if (next < tile.steps) stage(next % 2);
    __syncthreads();
  }
}

}  // namespace matmul
