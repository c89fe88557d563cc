// Computes dQ and dK of call.cuh: the terms in A and B, and the terms that link a segment's tokens
// to its checkpoints. It also sums the paths through those checkpoints.
//
// A block owns up to 64 key channels of a segment of a key head, and a warp 16 of them. For each
// value head the warp sums dO S^T, Z S^T and E dS^T over the slabs, and only then applies the
// gates. The slabs arrive through pipeline.cuh, which has the only barriers.
#pragma once

#include "gdn/backward/call.cuh"
#include "gdn/backward/pipeline.cuh"

namespace gdn::backward::across {

template <class Config>
constexpr int kThreads = 32 * Config::kWarps;

template <class Config>
struct Stage {
  typename Slab<Config>::Tokens tokens;
  typename Slab<Config>::Checkpoints checkpoints[Config::kWarps];
};

// One value head's sums over the slabs.
template <class Config>
struct Sums {
  Accumulator by_query[kChunks], by_key[kChunks], written[kChunks];  // dO S^T, Z S^T, E dS^T
  Accumulator through;  // S dS^T, whose trace sums the paths that cross the entire segment

  DEVICE void add(const Stage<Config>& stage, int warp) {
    const auto state = stage.checkpoints[warp].state.fetch_transposed();
    const auto grad_state = stage.checkpoints[warp].grad_state.fetch_transposed();
    if constexpr (kScaled<Config>) {
      // Only the trace is kept, in element 0, which frees the registers that the scales need.
      const RowValues own = diagonal(product(state.halves, grad_state.halves));
      through.value[0] =
          fmaf(own.slot[0] + own.slot[1], state.scale * grad_state.scale, through.value[0]);
    } else {
      through = product(state, grad_state, through);
    }
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      by_query[j] = product(stage.tokens.grad[j].fetch(), state, by_query[j]);
      by_key[j] = product(stage.tokens.z[j].fetch(), state, by_key[j]);
      if constexpr (kScaled<Config>)
        __syncwarp();  // or ptxas starts more than it has registers for
      written[j] = product(stage.tokens.e[j].fetch(), grad_state, written[j]);
    }
  }

  DEVICE float trace() const {
    if constexpr (kScaled<Config>)
      return common::sum_lanes(holds_diagonal() ? through.value[0] : 0.f);
    const RowValues own = diagonal(through);
    return common::sum_lanes(holds_diagonal() ? own.slot[0] + own.slot[1] : 0.f);
  }
};

// A warp's 16 key channels of dQ and dK.
template <class Config>
class Channels {
  using Block = typename Config::Block;

  const Segment<Config>& segment;
  const KeySegment<Config>& keys = segment.keys();
  const int block;
  Accumulator dq[kChunks] = {}, dk[kChunks] = {};

 public:
  // Starts with dQ = A K and dK = A^T Q + (B + B^T) K.
  DEVICE Channels(const Segment<Config>& segment, int block) : segment(segment), block(block) {
    typename Config::RowBlock k[kChunks];
#pragma unroll
    for (int t = 0; t < kChunks; ++t) {
      const auto q = keys.q[t][block].load().transposed();
      k[t] = keys.k[t][block].load().transposed();
#pragma unroll
      for (int s = 0; s <= t; ++s) {
        const Block a = keys.a[pair_of(t, s)].load(), b = keys.b[pair_of(t, s)].load();
        dq[t] = product(a, k[s], dq[t]);
        dk[t] = product(b, k[s], dk[t]);
        dk[s] = product(a.transposed(), q, product(b.transposed(), k[t], dk[s]));
      }
    }
  }

  // Adds one value head's checkpoint terms, and stores its paths.
  DEVICE void add(const Sums<Config>& sums, ValueSegment<Config>& values) {
    const float through = values.from_start[kSegment - 1] * sums.trace();
    RowValues ends[kChunks], starts[kChunks];
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      const auto from_start = RowValues::load(values.from_start + j * kChunk);
      const auto to_end = RowValues::load(values.to_end + j * kChunk);
      const auto beta = RowValues::load(values.beta + j * kChunk);
      const Accumulator q = keys.q[j][block].load().widened();
      const Accumulator k = keys.k[j][block].load().widened();
      Accumulator reads, writes;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float by_query = segment.call.scale * from_start(e) * sums.by_query[j].value[e];
        const float by_key = -beta(e) * from_start(e) * sums.by_key[j].value[e];
        const float written = beta(e) * to_end(e) * sums.written[j].value[e];
        dq[j].value[e] += by_query;
        dk[j].value[e] += by_key + written;
        reads.value[e] = q.value[e] * by_query + k.value[e] * by_key;
        writes.value[e] = k.value[e] * written;
      }
      ends[j] = row_sums(reads);
      starts[j] = row_sums(writes);
    }
    // Paths that cross the segment count for every token, so they end at the last one.
    if (fragment_row(2) == kChunk - 1) ends[kChunks - 1].slot[1] += through;
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      ends[j].store(values.ends[block] + j * kChunk);
      starts[j].store(values.starts[block] + j * kChunk);
    }
  }

  DEVICE void store() const {
    if constexpr (kScalesGradients<Config>) {
      if (segment.call.normalize) {
        store_scaled(dq, segment.keys().dq_scale, segment.call.dq);
        store_scaled(dk, segment.keys().dk_scale, segment.call.dk);
        return;
      }
    }
    store(dq, keys.query_scale, segment.call.dq);
    store(dk, keys.key_scale, segment.call.dk);
  }

 private:
  template <class Scales, class Array>
  DEVICE void store_scaled(const Accumulator (&x)[kChunks], Scales& scales,
                           const Array& array) const {
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      const float gain = common::gain_for(common::max_lanes(common::largest_in_lane(x[j])));
      scales[j][block] = common::inverse_of_power(gain);
      segment.template rows<Config::kKeySize>(array, segment.key_head, j)
          .store(block, common::scaled(x[j], gain));
    }
  }

  template <class Array>
  DEVICE void store(const Accumulator (&x)[kChunks], const float* scale, const Array& array) const {
    RowValues scales[kChunks];
#pragma unroll
    for (int j = 0; j < kChunks; ++j) scales[j] = RowValues::load(scale + j * kChunk);
#pragma unroll
    for (int j = 0; j < kChunks; ++j) {
      segment.template rows<Config::kKeySize>(array, segment.key_head, j)
          .store(block, scale_rows(x[j], scales[j]));
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kParts = ceil_div(kKeyBlocks<Config>, Config::kWarps);
  const Segment<Config> segment(call, blockIdx.x / kParts);
  if (segment.tokens.length == 0) return;
  // If the channels do not divide evenly, the last block overlaps the one before it. Both write the
  // same bits, so the race is harmless.
  const int first =
      min(int(blockIdx.x % kParts) * Config::kWarps, kKeyBlocks<Config> - Config::kWarps);
  const int warp = common::warp();
  auto slabs = make_slab_pipeline<Stage<Config>>(
      segment, [=](Stage<Config>& stage, const Slab<Config>& slab) {
        copy<kThreads<Config>>(stage.tokens, &slab.tokens);
        copy<kThreads<Config>>(stage.checkpoints, slab.checkpoints + first);
      });
  Channels<Config> channels(segment, first + warp);
  // Counting in heads rather than in members spares ptxas a register that it does not have.
  const int step = segment.head(1) - segment.head(0);
  for (int own = 0; own < step * segment.group_size(); own += step) {
    Sums<Config> sums = {};
#pragma unroll 1
    for (int slab = 0; slab < kValueBlocks<Config>; ++slab) sums.add(slabs.next(), warp);
    channels.add(sums, (&segment.values(0))[own]);
  }
  channels.store();
}

}  // namespace gdn::backward::across
