// Brings a step of one operand from device memory into registers, for any strides.
#pragma once

#include "common/packed.cuh"

namespace matmul {

// How an operand lies in memory; neighbouring threads follow the shorter stride.
enum Access {
  kVectors,     // terms are dense and aligned: one load a piece
  kAlongTerms,  // element by element
  kAlongRows,
};

// kRows rows of kPieces pieces of kPieceTerms terms, spread over kThreads threads.
template <class Element, Access kAccess, int kRows, int kPieces, int kPieceTerms, int kThreads>
struct Loader {
  using Piece = common::Packed<Element, kPieceTerms>;
  static constexpr int kEach = kRows * kPieces / kThreads;
  Piece held[kEach];

  // Terms past the end are zeros. Rows past the end repeat the last, and their sums are dropped.
  DEVICE void fetch(common::View<const Element, 2> matrix, int rows, int first_term, int terms) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      held[i] = Piece::template load<kAccess == kVectors>(
          matrix[min(row(i), rows - 1)], first_term + piece(i) * kPieceTerms, terms);
    }
  }

  // Calls put(row, piece's number, piece).
  template <class Put>
  DEVICE void deliver(Put put) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) put(row(i), piece(i), held[i]);
  }

 private:
  DEVICE static u32 place(int i) { return threadIdx.x % kThreads + i * kThreads; }
  DEVICE static int row(int i) {
    return kAccess == kAlongRows ? place(i) % kRows : place(i) / kPieces;
  }
  DEVICE static int piece(int i) {
    return kAccess == kAlongRows ? place(i) / kRows : place(i) % kPieces;
  }
};

// The double-buffered loop around two loaders: a step is fetched while the one before it is
// multiplied, and one block barrier a step publishes it. The callbacks take the buffer's number.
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
