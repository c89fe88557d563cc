// How within.cuh and across.cuh are given what the scans wrote.
#pragma once

#include "gdn/backward/call.cuh"

namespace gdn::backward {

// A pipeline with one step for each slab of each value head in a segment's group. `fill(stage,
// slab)` starts a step's copies.
template <class Stage, class Config, class Fill>
DEVICE auto make_slab_pipeline(const Segment<Config>& segment, Fill fill) {
  constexpr int kSlabs = kValueBlocks<Config>;
  const int head_step = segment.head(1) - segment.head(0);
  return make_pipeline<Stage, Config::kStages>(
      segment.group_size() * kSlabs,
      [=, values = &segment.values(0), slab = 0](Stage& stage) mutable {
        fill(stage, values->slabs[slab]);
        if (++slab == kSlabs) values += head_step, slab = 0;
      });
}

}  // namespace gdn::backward
