// Sums dq and dk over the value heads of a key head. With normalize_qk, each row then loses its
// component along the normalised row of Q or K, and is scaled as that row was.
//
// A block owns a segment of a key head, and a warp 16 tokens of dq or of dk. There is no barrier.
#pragma once

#include "gdn/kda/gradients.cuh"

namespace gdn::kda::finish {

constexpr int kThreads = 32 * 2 * kChunks;

template <class Config>
DEVICE void run(const Call<Config>& call, const Scratch<Config>& scratch,
                const Gradients<Config>& gradients) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int key_head = blockIdx.x % call.key_heads, group = call.value_heads / call.key_heads;
  const int head_step = call.cyclic_heads ? call.key_heads : 1;
  const Segment<Config> segment(call, scratch, blockIdx.x / call.key_heads,
                                call.cyclic_heads ? key_head : key_head * group);
  if (segment.length == 0) return;
  const bool is_key = common::warp() >= kChunks;
  const int j = common::warp() % kChunks;
  const auto summed = [&](int i) {
    Accumulator sum = {};
    for (int member = 0; member < group; ++member) {
      const KeyGradients<Config>& own = gradients.unfinished[segment.entry + member * head_step];
      sum = plus(sum, (is_key ? own.dk : own.dq)[j][i].load().widened());
    }
    return sum;
  };

  const auto inputs = segment.rows(is_key ? segment.k() : segment.q(), j);
  RowValues scales, along;
  if constexpr (Config::kNormalize) {
    const SavedSegment<Config>& saved = scratch.saved[segment.entry];
    scales = RowValues::load((is_key ? saved.key_scale : saved.query_scale) + 16 * j);
    Accumulator terms = {};
#pragma unroll 4
    for (int i = 0; i < kKeyBlocks<Config>; ++i)
      terms = plus(terms, times(scale_rows(inputs.load(i), scales), summed(i)));
    along = row_sums(terms);
  }
  const auto result = segment.template rows<Config::kKeySize>(
      segment.select(is_key ? gradients.dk : gradients.dq, key_head), j);
#pragma unroll 1
  for (int i = 0; i < kKeyBlocks<Config>; ++i) {
    Accumulator x = summed(i);
    if constexpr (Config::kNormalize) {
      const Accumulator unit = scale_rows(inputs.load(i), scales);
      x = make_block([&](int e) { return scales(e) * (x.value[e] - along(e) * unit.value[e]); });
    }
    result.store(i, x);
  }
}

}  // namespace gdn::kda::finish
