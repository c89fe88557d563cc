// The arguments of step.cuh, how its threads share a state, and its shared memory.
#pragma once

#include "common/packed.cuh"
#include "gdn/call.cuh"
#include "gdn/layer/gates.cuh"
#include "gdn/slots.cuh"

namespace gdn::step {

using common::ceil_div;
using common::Quad;

constexpr int kRowThreads = 16;
constexpr int kRawFloats = 2048;

template <class Config>
struct Call {
  View<const typename Config::Element, 4> q, k, v, z;  // [batch, token, head, channel]
  View<const typename Config::Gate, Config::kByChannel ? 4 : 3> g;
  View<const typename Config::Beta, 3> beta;  // [batch, token, head]
  View<typename Config::Element, 4> out;
  View<typename Config::State, 4> pool;  // [slot, head, key, value]
  View<float, 4> raw;                    // o before its norm; null if it fits shared memory
  Slots slots, write_slots;
  gates::Weights logits;  // null if g and beta are gates already
  common::AnyFloats gamma;
  int tokens, key_heads, value_heads, cyclic_heads, writes_every_token;
  // Early blocks prefetch their own states, and late ones have theirs prefetched `lookahead` blocks
  // before. There are neither unless each head's state is contiguous and aligned.
  u32 early_blocks, first_late_block, lookahead;
  float scale, eps;
};

template <class Config>
struct Shape {
  static constexpr int kColumnThreads = Config::kColumnThreads;
  static constexpr int kThreads = kRowThreads * kColumnThreads;
  static constexpr int kRowQuads = ceil_div(Config::kKeySize, 4 * kRowThreads);
  static constexpr int kRows = 4 * kRowQuads * kRowThreads;
  static constexpr int kColumnQuads = Config::kColumnQuads;
  static constexpr int kSlab = 4 * kColumnQuads * kColumnThreads;
  static constexpr int kSlabs = ceil_div(Config::kValueSize, kSlab);

  // Consecutive threads lie along the pool's dense axis, so that their accesses coalesce.
  DEVICE static int row_thread() {
    return Config::kKeysDense ? threadIdx.x % kRowThreads : threadIdx.x / kColumnThreads;
  }
  DEVICE static int column_thread() {
    return Config::kKeysDense ? threadIdx.x / kRowThreads : threadIdx.x % kColumnThreads;
  }
  DEVICE static int first_row(int quad) { return 4 * (quad * kRowThreads + row_thread()); }
  DEVICE static int column_quad(int quad) {
    return Config::kPairedQuads ? 2 * column_thread() + quad : shared_quad(quad);
  }

  // Where that quad lies in shared memory. Paired quads lie apart there, or they would share banks.
  DEVICE static int shared_quad(int quad) { return quad * kColumnThreads + column_thread(); }
  // The column of the slab whose sums lie at the thread's index in shared memory.
  DEVICE static int finished_column() {
    const u32 quad = threadIdx.x / 4, paired = quad % kColumnThreads * 2 + quad / kColumnThreads;
    return Config::kPairedQuads ? 4 * paired + threadIdx.x % 4 : threadIdx.x;
  }
};

template <class Config>
struct Shared {
  static constexpr int kQuads = Shape<Config>::kSlab / 4;
  struct Sums {
    Quad by_key[kQuads], by_query[kQuads];
    Quad dots;  // q.k, k.k, q.q; it also makes the pitch an odd number of quads
  } sums[kRowThreads];
  Quad delta[kQuads];
  alignas(16) float decay[Config::kByChannel ? Shape<Config>::kRows : 1];
  alignas(16) float raw[Config::kGated ? kRawFloats : 4];
};

}  // namespace gdn::step
