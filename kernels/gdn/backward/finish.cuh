// The two results that need all of a row's channels. A block owns a segment of a key head.
//
// dg adds up the partial sums of paths, a warp for each value head. With normalize_qk, dQ and dK
// lose their parts along the normalised rows, a warp for each chunk of each.
#pragma once

#include "gdn/backward/call.cuh"

namespace gdn::backward::finish {

constexpr int kWarps = 2 * kChunks, kThreads = 32 * kWarps;

using Two = common::Vector<float, 2>;

// Of tokens 2 `index` and the next.
template <int kParts>
DEVICE Two total(const float (&parts)[kParts][kSegment], int index) {
  Two sum = {};
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const Two x = reinterpret_cast<const Two*>(parts[part])[index];
    sum = {sum.at[0] + x.at[0], sum.at[1] + x.at[1]};
  }
  return sum;
}

// The sum of all lower lanes' values.
DEVICE float sum_below(const Two& x) {
  const float sum = __shfl_up_sync(common::kAllLanes, common::running_sum(x.at[0] + x.at[1]), 1);
  return lane() ? sum : 0.f;
}

template <class Config>
DEVICE void write_dg(const Segment<Config>& segment, int reader) {
  const ValueSegment<Config>& values = segment.values(reader);
  const Two starts = total(values.starts, lane()), ends = total(values.ends, 31 - lane());
  const float before = sum_below(starts), from_odd = sum_below(ends) + ends.at[1];
  const auto mirrored = [](float x) { return __shfl_xor_sync(common::kAllLanes, x, 31); };
  const float even = before + mirrored(from_odd + ends.at[0]);
  const float odd = before + starts.at[0] + mirrored(from_odd);
  const auto dg = segment.tokens.of(segment.call.dg, segment.head(reader));
  dg.store_if(2 * lane() < segment.tokens.length, 2 * lane(), even);
  dg.store_if(2 * lane() + 1 < segment.tokens.length, 2 * lane() + 1, odd);
}

template <class Config>
DEVICE void project(const Segment<Config>& segment, bool keys, int chunk) {
  const Tile<Config>* units = (keys ? segment.keys().k : segment.keys().q)[chunk];
  const auto rows = segment.template rows<Config::kKeySize>(
      keys ? segment.call.dk : segment.call.dq, segment.key_head, chunk);
  Accumulator terms = {};
#pragma unroll 4
  for (int i = 0; i < kKeyBlocks<Config>; ++i) {
    terms = plus(terms, times(rows.load(i), units[i].load().widened()));
  }
  const RowValues along = row_sums(terms);
#pragma unroll 1
  for (int i = 0; i < kKeyBlocks<Config>; ++i) {
    const Accumulator x = rows.load(i), unit = units[i].load().widened();
    rows.store(i, make_block([&](int e) { return x.value[e] - along(e) * unit.value[e]; }));
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const Segment<Config> segment(call, blockIdx.x);
  if (segment.tokens.length == 0) return;
  const int warp = common::warp();
  for (int reader = warp; reader < segment.readers(); reader += kWarps) write_dg(segment, reader);
  if (call.normalize) project(segment, warp >= kChunks, warp % kChunks);
}

}  // namespace gdn::backward::finish
