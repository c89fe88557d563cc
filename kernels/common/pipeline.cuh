// A multistage cp.async pipeline. All of a block's threads fill the stages, which lie at the start
// of shared memory, kStages - 1 steps ahead of their use. Before 8.0 a copy is a load and a store.
#pragma once

#include "common/element.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/shared.cuh"

namespace common {

// Starts the block's copy of `target`, less its last kLeftOut bytes.
template <int kThreads, int kLeftOut = 0, class Part>
DEVICE void copy(Part& target, const void* source) {
  using Vector = common::Vector<u32, 4>;
  constexpr int kVectors = (sizeof(Part) - kLeftOut) / sizeof(Vector);
#pragma unroll
  for (int first = 0; first < kVectors; first += kThreads) {
    const int p = first + threadIdx.x;
    if (first + kThreads <= kVectors || p < kVectors)
      ptx::start_copy((Vector*)&target + p, (const Vector*)source + p);
  }
}

// `fill(stage)` starts the copies of the next step, and is called once for each of `steps`.
template <class Stage, int kStages, class Fill>
class Pipeline {
  using Stages = Stage[kStages];
  Stages& stages = ptx::shared_memory<Stages>();
  Fill fill;
  int unfilled, next_stage = 0;

 public:
  DEVICE Pipeline(int steps, Fill fill) : fill(fill), unfilled(steps) {
#pragma unroll 1
    for (int stage = 1; stage < kStages; ++stage) fill_next();
  }

  // Returns the next step's stage. One barrier says both that this stage is full and that the
  // previous one is empty. With a single stage, these take a barrier each.
  DEVICE const Stage& next() {
    if constexpr (kStages == 1) {
      __syncthreads();
      fill_next();
    }
    ptx::wait_copies<kStages == 1 ? 0 : kStages - 2>();
    __syncthreads();
    if constexpr (kStages > 1) fill_next();
    return stages[next_stage];
  }

 private:
  DEVICE void fill_next() {
    if (unfilled-- > 0) fill(stages[next_stage]);
    ptx::commit_copies();
    next_stage = next_stage == kStages - 1 ? 0 : next_stage + 1;
  }
};

template <class Stage, int kStages, class Fill>
DEVICE Pipeline<Stage, kStages, Fill> make_pipeline(int steps, Fill fill) {
  return {steps, fill};
}

}  // namespace common
