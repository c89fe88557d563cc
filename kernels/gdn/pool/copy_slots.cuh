// Copies states or histories out of a pool or into it, and converts their type. A block takes
// kBlockQuads quads of one entry. An entry with no source is zeros, and one with no target is
// skipped.
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"
#include "gdn/slots.cuh"

namespace gdn::copy_slots {

constexpr int kThreads = 256, kInFlight = 8, kBlockQuads = kThreads * kInFlight;

template <class Config>
struct Call {
  common::View<const typename Config::Source, 4> source;  // [slot, head, row, column]; may be null
  common::View<typename Config::Target, 4> target;
  Slots sources, targets;
  int heads, rows, columns;
  int blocks_across;  // that cover one head
  int skips_zeros;    // an entry with no source is skipped too
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const u32 matrix = blockIdx.x / call.blocks_across, row_quads = common::ceil_div(call.columns, 4);
  const int n = matrix / call.heads, head = matrix % call.heads;
  const u32 first = blockIdx.x % call.blocks_across * kBlockQuads + threadIdx.x;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const i64 source = call.source.data ? call.sources.load(n, 0, n) : -1;
  const i64 target = call.targets.load(n, 0, n);
  if (target < 0 || (source < 0 && call.skips_zeros)) return;
  common::Quad quads[kInFlight] = {};
  const auto each_quad = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 index = first + i * kThreads, row = index / row_quads;
      if (row < u32(call.rows)) visit(quads[i], row, 4 * (index % row_quads));
    }
  };
  if (source >= 0) {
    each_quad([&](common::Quad& quad, int row, int column) {
      quad = common::load_quad(call.source[source][head][row], column, call.columns);
    });
  }
  each_quad([&](const common::Quad& quad, int row, int column) {
    common::store_rounded(call.target[target][head][row], column, call.columns, quad);
  });
}

}  // namespace gdn::copy_slots
