// The gains of gdn/gains.cuh in chunk_mma's passes: their bounds, and the records that the backward
// pass's scans leave of them.
#pragma once

#include "gdn/gains.cuh"
#include "gdn/sm90/job.cuh"

namespace gdn::sm90 {

// The largest scalars among a chunk's tokens.
struct alignas(16) LargestScalars {
  float key_scale, query_scale, beta;
  float inverse_p_gain;  // with the part of call.scale that P lacks
};

// What a producer group tells the scan about a chunk.
struct alignas(16) Bounds {
  Bound next_state, errors;
  float growth[4];         // without norms, each preparing warp's largest |T|
  LargestScalars scalars;  // only in reverse
};

// What the backward pass's scans tell segment_gradients about 16 value columns of a chunk.
struct Record {
  struct alignas(16) Sizes {
    float inverse_state_gain;  // of the state that the chunk's recall read
    float inverse_error_gain, largest_error, largest_input;
  } sizes;
  LargestScalars scalars;  // only in reverse
};

struct RecordedCheckpoint : Checkpoint {
  Record records[kSegment / kChunk][kHeadSize / 16];
};

template <class Config>
using CheckpointOf = Choose<kHasGains<Config>, RecordedCheckpoint, Checkpoint>;

template <class Config>
struct PassGains : Gains {
  float largest_state, largest_input;

  DEVICE void choose(const Bounds& bounds, const common::Operand (&input)[4]) {
    largest_input = common::largest(input);
    const float* parts = bounds.growth;
    const float growth =
        Config::kNormalize ? 1.f : fmaxf(fmaxf(parts[0], parts[1]), fmaxf(parts[2], parts[3]));
    next_state = gain_for(growth * bounds.next_state(largest_state, largest_input));
    if constexpr (Config::kPass == Pass::kOutput) {
      choose_errors<Config>(bounds.errors.by_state * largest_state, largest_input);
    } else {
      errors = gain_for(growth * bounds.errors(largest_state, largest_input));
      if constexpr (Config::kPass != Pass::kReverse) errors = fminf(errors, kMostForHalves);
    }
  }
};

}  // namespace gdn::sm90
