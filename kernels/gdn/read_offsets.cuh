// Starts a call on packed sequences. The host cannot validate offsets that live on the device, so
// they count as their running maximum, clamped to the tokens: the zeros that pad a graph's buffer
// are then empty sequences. Block 0 stores those offsets for the later kernels.
//
// All blocks zero the results' tokens outside every sequence, which no later kernel writes. Usually
// there are none.
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared.cuh"

namespace gdn::read_offsets {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kMostResults = 5;

using WarpMaxima = int[kWarps];

struct Result {
  common::View<char, 3> rows;  // [token, head, channel]
  int heads, channels, bytes_each;
};

struct Call {
  common::View<const char, 1> given;
  int* offsets;
  Result results[kMostResults];  // unused ones have no heads
  int bytes_each;
  int sequences, tokens;
};

DEVICE int load_clamped(const Call& call, i64 index) {
  if (index > call.sequences) return 0;
  const char* address = &call.given[index];
  const i64 offset = call.bytes_each == 8 ? *(const i64*)address : *(const int*)address;
  return offset < 0 ? 0 : offset > call.tokens ? call.tokens : int(offset);
}

// Returns the end of the last sequence.
DEVICE int running_maximum(const Call& call) {
  auto& warp_maxima = ptx::shared_memory<WarpMaxima>();
  const int own_warp = common::warp();
  int so_far = 0;
  for (i64 first = 0; first <= call.sequences; first += kThreads) {
    const i64 index = first + threadIdx.x;
    int offset = load_clamped(call, index);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      offset = max(offset, __shfl_up_sync(common::kAllLanes, offset, distance));
    }
    if (common::lane() == 31) warp_maxima[own_warp] = offset;
    __syncthreads();
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == own_warp) offset = max(offset, so_far);
      so_far = max(so_far, warp_maxima[warp]);
    }
    if (blockIdx.x == 0 && index <= call.sequences) call.offsets[index] = offset;
    __syncthreads();
  }
  return so_far;
}

DEVICE void zero_token(const Result& result, i64 token) {
  const int count = result.heads * result.channels;
  for (int i = threadIdx.x; i < count; i += kThreads) {
    char* element = &result.rows[token][i / result.channels][i % result.channels];
    if (result.bytes_each == 4) {
      *(u32*)element = 0;
    } else {
      *(u16*)element = 0;
    }
  }
}

DEVICE void run(const Call& call) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int begin = load_clamped(call, 0), inside = running_maximum(call) - begin;
  for (i64 i = blockIdx.x; i < call.tokens - inside; i += gridDim.x) {
#pragma unroll
    for (const Result& result : call.results) zero_token(result, i < begin ? i : i + inside);
  }
}

}  // namespace gdn::read_offsets
