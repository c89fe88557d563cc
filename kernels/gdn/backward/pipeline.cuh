// Stages in shared memory that all of a block's threads fill, some steps ahead of their use.
// Before 8.0 a copy is a plain load and store.
#pragma once

#include "gdn/backward/call.cuh"
#include "ptx/shared.cuh"

#if DRAGONRT_ARCH >= 80
#include "ptx/async_copy.cuh"
#endif

namespace gdn::backward {

using Piece = common::Vector<u32, 4>;

// Zeros if the source is not `real`.
DEVICE void copy_piece(void* target, const void* source, bool real = true) {
#if DRAGONRT_ARCH >= 80
  ptx::start_copy(target, source, real);
#else
  *(Piece*)target = real ? *(const Piece*)source : Piece{};
#endif
}

template <int kThreads, class Part>
DEVICE void copy(Part& target, const void* source) {
  constexpr int kPieces = sizeof(Part) / sizeof(Piece);
#pragma unroll
  for (int first = 0; first < kPieces; first += kThreads) {
    const int p = first + threadIdx.x;
    if (first + kThreads <= kPieces || p < kPieces)
      copy_piece((Piece*)&target + p, (const Piece*)source + p);
  }
}

// `fill(stage)` starts the copies of the next step, and is called once for each of `steps`.
template <class Stage, int kStages, class Fill>
class Pipeline {
  using Stages = Stage[kStages];
  Stages& stages = ptx::shared_memory<Stages>();
  Fill fill;
  int unfilled, free = 0;

 public:
  DEVICE Pipeline(int steps, Fill fill) : fill(fill), unfilled(steps) {
#pragma unroll 1
    for (int stage = 1; stage < kStages; ++stage) fill_next();
  }

  // One barrier says both that a stage has arrived and that the stage before it is free.
  DEVICE const Stage& next() {
    if constexpr (kStages == 1) {
      __syncthreads();
      fill_next();
    }
#if DRAGONRT_ARCH >= 80
    ptx::wait_copies<kStages == 1 ? 0 : kStages - 2>();
#endif
    __syncthreads();
    if constexpr (kStages > 1) fill_next();
    return stages[free];
  }

 private:
  DEVICE void fill_next() {
    if (unfilled-- > 0) fill(stages[free]);
#if DRAGONRT_ARCH >= 80
    ptx::commit_copies();
#endif
    free = free == kStages - 1 ? 0 : free + 1;
  }
};

template <class Stage, int kStages, class Fill>
DEVICE Pipeline<Stage, kStages, Fill> pipeline_of(int steps, Fill fill) {
  return {steps, fill};
}

// A step for each slab of each of a segment's value heads. `fill(stage, slab)` starts its copies.
template <class Stage, class Config, class Fill>
DEVICE auto slabs_of(const Segment<Config>& segment, Fill fill) {
  constexpr int kSlabs = kValueBlocks<Config>;
  const int heads_apart = segment.head(1) - segment.head(0);
  return pipeline_of<Stage, Config::kStages>(
      segment.readers() * kSlabs, [=, values = &segment.values(0), slab = 0](Stage& stage) mutable {
        fill(stage, values->slabs[slab]);
        if (++slab == kSlabs) values += heads_apart, slab = 0;
      });
}

}  // namespace gdn::backward
