// Finishes the two results that need all of a row's channels. A block owns a segment of a key head,
// and there is no barrier.
//
// dg is the total of the paths' partial sums (call.cuh), with a warp for each value head. With
// normalize_qk, each row of dQ and dK then loses its component along the normalised row of Q or K,
// with a warp for each chunk of either. Those rows are read back from the results, so they are
// rounded to Element twice; see also GradientScales.
#pragma once

#include "gdn/backward/call.cuh"

namespace gdn::backward::finish {

constexpr int kWarps = 2 * kChunks, kThreads = 32 * kWarps;

using FloatPair = common::Vector<float, 2>;

// Adds up the partial sums of tokens 2 * index and 2 * index + 1.
template <int kParts>
DEVICE FloatPair total(const float (&parts)[kParts][kSegment], int index) {
  FloatPair sum = {};
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const FloatPair x = reinterpret_cast<const FloatPair*>(parts[part])[index];
    sum = {sum.at[0] + x.at[0], sum.at[1] + x.at[1]};
  }
  return sum;
}

// Exclusive prefix sum across the warp, of both values of each lane.
DEVICE float sum_below(const FloatPair& x) {
  const float sum = __shfl_up_sync(common::kAllLanes, common::running_sum(x.at[0] + x.at[1]), 1);
  return lane() ? sum : 0.f;
}

template <class Config>
DEVICE void write_dg(const Segment<Config>& segment, int member) {
  const ValueSegment<Config>& values = segment.values(member);
  // `ends` needs a suffix sum, so it is read in reverse lane order and mirrored back afterwards.
  const FloatPair starts = total(values.starts, lane()), ends = total(values.ends, 31 - lane());
  const float before = sum_below(starts), from_odd = sum_below(ends) + ends.at[1];
  const auto mirrored = [](float x) { return __shfl_xor_sync(common::kAllLanes, x, 31); };
  const float even = before + mirrored(from_odd + ends.at[0]);
  const float odd = before + starts.at[0] + mirrored(from_odd);
  const auto dg = segment.tokens.of(segment.call.dg, segment.head(member));
  dg.store_if(2 * lane() < segment.tokens.length, 2 * lane(), even);
  dg.store_if(2 * lane() + 1 < segment.tokens.length, 2 * lane() + 1, odd);
}

// x -= (x . u) u for each row x of a chunk's dQ or dK, where u is the normalised row of Q or K.
template <class Config>
DEVICE void project(const Segment<Config>& segment, bool keys, int chunk) {
  const RowTile<Config>* units = (keys ? segment.keys().k : segment.keys().q)[chunk];
  const auto rows = segment.template rows<Config::kKeySize>(
      keys ? segment.call.dk : segment.call.dq, segment.key_head, chunk);
  const auto load = [&](int i) {
    if constexpr (!kScalesGradients<Config>) {
      return rows.load(i);
    } else {
      const KeySegment<Config>& stored = segment.keys();
      const float* norms = (keys ? stored.key_scale : stored.query_scale) + chunk * kChunk;
      const float scale = (keys ? stored.dk_scale : stored.dq_scale)[chunk][i];
      return scale_rows(common::scaled(rows.load(i), scale), RowValues::load(norms));
    }
  };
  Accumulator terms = {};
#pragma unroll 4
  for (int i = 0; i < kKeyBlocks<Config>; ++i) {
    terms = plus(terms, times(load(i), units[i].load().widened()));
  }
  const RowValues along = row_sums(terms);
#pragma unroll 1
  for (int i = 0; i < kKeyBlocks<Config>; ++i) {
    const Accumulator x = load(i), unit = units[i].load().widened();
    rows.store(i, make_block([&](int e) { return x.value[e] - along(e) * unit.value[e]; }));
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const Segment<Config> segment(call, blockIdx.x);
  if (segment.tokens.length == 0) return;
  const int warp = common::warp();
  for (int member = warp; member < segment.group_size(); member += kWarps)
    write_dg(segment, member);
  if (call.normalize) project(segment, warp >= kChunks, warp % kChunks);
}

}  // namespace gdn::backward::finish
