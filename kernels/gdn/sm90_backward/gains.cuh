// How segment_gradients keeps Half operands in range; common/range.cuh defines gains.
//
// The scans stored S, dS, E and Z with a gain for each 16 value columns, and E and Z for each chunk
// too (sm90/gains.cuh). Those of S and dS are undone in the operands that multiply them. E and Z
// are brought to one gain each in shared memory, since they meet in products without a register
// operand.
//
// The accumulators of dQ and dK have a gain each, which the weighted operands share. It comes from
// the largest entries that the scans recorded, and can only fall from one value head to the next.
#pragma once

#include "gdn/sm90/gains.cuh"

namespace gdn::sm90_backward {

// What one of the two scans stored.
struct ScanGains {
  float inverse_state[8];
  u32 to_common[2][8];   // pairs of Halves that take a chunk's errors to the common gain
  float inverse_errors;  // of that common gain
};

struct SumGain {
  float gain;
  float change;  // since the previous value head
};

struct HeadGains {
  ScanGains scans[2];
  SumGain sums[2];

  DEVICE const ScanGains& forward() const { return scans[0]; }
  DEVICE const ScanGains& reverse() const { return scans[1]; }
  DEVICE const SumGain& grad_q() const { return sums[0]; }
  DEVICE const SumGain& grad_k() const { return sums[1]; }
};

// A lane's share of the HeadGains, in the gates warp. The lane has the Record of scan lane / 16 for
// chunk lane / 8 % 2 and the value columns from 16 (lane % 8) on, and the gain of sum lane / 16.
class LaneGains {
  float inverse_state, inverse_errors, to_common, wanted;

  DEVICE static float of_scan(int scan, float x) {
    return max_lanes(lane() / 16 == scan ? x : 0.f);
  }

 public:
  LaneGains() = default;

  DEVICE LaneGains(const sm90::RecordedCheckpoint& checkpoint, int tokens, float scale) {
    int index = lane();
    ptx::pin(index);
    const int reverse = index / 16, last = tokens > sm90::kChunk;
    const sm90::Record& stored = checkpoint.records[index / 8 & last][index % 8];
    const auto record = stored.sizes;
    const auto scalars = reverse ? stored.scalars : sm90::LargestScalars{};
    inverse_state = checkpoint.records[reverse & last][index % 8].sizes.inverse_state_gain;
    const float inverses[2] = {of_scan(0, record.inverse_error_gain),
                               of_scan(1, record.inverse_error_gain)};
    inverse_errors = reverse ? inverses[1] : inverses[0];
    to_common = record.inverse_error_gain * inverse_of_power(inverse_errors);

    // Each bound has the operands that meet a state, then the weighted dot products.
    const float beta = max_lanes(scalars.beta), key_scale = max_lanes(scalars.key_scale);
    const float e = beta * of_scan(0, record.largest_error),
                z = beta * of_scan(1, record.largest_error);
    const float grad_out = fabsf(scale) * of_scan(1, record.largest_input);
    const float state = of_scan(0, inverse_state), dot = sm90::kHeadSize * e;
    const float for_q = grad_out * fmaxf(state, dot * key_scale);
    const float for_k =
        fmaxf(fmaxf(e * of_scan(1, inverse_state), z * state),
              dot * fmaxf(grad_out * max_lanes(scalars.query_scale), z * key_scale));
    // The mantissa of a row's inverse norm is part of its weights, and below 2.
    wanted = gain_for(2.f * (reverse ? for_k : for_q));
    ptx::pin(inverse_state), ptx::pin(inverse_errors), ptx::pin(to_common), ptx::pin(wanted);
  }

  DEVICE void store(HeadGains& stored, bool is_first_head) const {
    int index = lane();
    ptx::pin(index);
    ScanGains& scan = stored.scans[index / 16];
    scan.to_common[index / 8 % 2][index % 8] = common::narrow_pair<Half>(to_common, to_common);
    if (index % 16 < 8) scan.inverse_state[index % 8] = inverse_state;
    if (index % 16 > 0) return;
    scan.inverse_errors = inverse_errors;
    SumGain& sum = stored.sums[index / 16];
    const float before = is_first_head ? wanted : sum.gain, gain = fminf(before, wanted);
    sum = {gain, gain * inverse_of_power(before)};
  }
};

}  // namespace gdn::sm90_backward
