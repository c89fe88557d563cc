// Loads operands of any strides from device memory into registers, one step of the sum at a time.
#pragma once

#include "common/packed.cuh"
#include "matmul/product.cuh"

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

// A Loader that delivers float32: each element times the scale of its term. A step has at most 32
// terms, so a lane holds one scale, and shuffles share them out.
template <class Plain, int kVectorTerms>
struct ScalingLoader : Plain {
  using Vector = common::Packed<float, kVectorTerms>;
  float scale;

  DEVICE void fetch_scales(common::View<const float, 1> scales, int first_term, int terms) {
    scale = scales.load_padded(first_term + lane(), terms);
  }

  template <class Put>
  DEVICE void deliver(Put put) const {
    Plain::deliver([&](int r, int v, const typename Plain::Vector& loaded) {
      const Vector scaled = Vector::of([&](int i) {
        const float factor = __shfl_sync(common::kAllLanes, scale, v * kVectorTerms + i);
        return ptx::multiply(loaded[i], factor);
      });
      put(r, v, scaled);
    });
  }
};

// The loader of a product's operand a.
template <class Config, int kRowVectors, int kVectorTerms, int kThreads,
          class Plain = Loader<typename Config::Left, Config::kLeftAccess, Config::kRows,
                               kRowVectors, kVectorTerms, kThreads>>
using LeftLoader =
    Choose<kScalesTerms<typename Config::Epilogue>, ScalingLoader<Plain, kVectorTerms>, Plain>;

// The main loop, double-buffered: the next step is fetched into registers while this one is
// multiplied. stage(buffer) then writes it to shared memory, and the step's one block barrier makes
// it visible to multiply(buffer).
template <class Config, int kTerms, class Left, class Right, class Stage, class Multiply>
DEVICE void run_steps(const Tile<Config, kTerms>& tile, Left& left, Right& right, Stage stage,
                      Multiply multiply) {
  const auto& call = tile.call;
  for (int step = -1; step < tile.steps; ++step) {
    const int next = step + 1;
    if (next < tile.steps) {
      left.fetch(tile.a(next), call.rows - tile.row, tile.term(next), call.terms);
      right.fetch(tile.b(next), call.columns - tile.column, tile.term(next), call.terms);
      if constexpr (kScalesTerms<typename Config::Epilogue>) {
        static_assert(kTerms <= 32);
        left.fetch_scales(call.epilogue.term_scales[tile.addend(next)], tile.term(next),
                          call.terms);
      }
    }
    if (step >= 0) multiply(step % 2);
    if (next < tile.steps) stage(next % 2);
    __syncthreads();
  }
}

}  // namespace matmul
