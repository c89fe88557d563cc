// Zeroes the outputs after the last packed sequence. Only the device knows where that sequence
// ends, so a fixed number of blocks stride over the remaining tokens. Usually there are none.
#pragma once

#include "gdn/call.cuh"

namespace gdn::zero_tail {

constexpr int kThreads = 256;

template <class Config>
struct Call {
  View<typename Config::Output, 3> out;  // [token, head, channel]
  Offsets offsets;
  int sequences, tokens, heads, channels;
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const i64 end = call.offsets.load(call.sequences, 0, call.tokens);
  for (i64 token = end + blockIdx.x; token < call.tokens; token += gridDim.x) {
    for (int head = threadIdx.x / 32; head < call.heads; head += kThreads / 32) {
      for (int channel = lane(); channel < call.channels; channel += 32) {
        call.out[token][head][channel] = {};
      }
    }
  }
}

}  // namespace gdn::zero_tail
