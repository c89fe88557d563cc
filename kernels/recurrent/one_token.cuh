// One token, as in decoding. A rule gives three factors for each row of the state:
//
//     part = sum over rows of reader * row,   then   row = decay * row + key * v
//
// The time goes into moving the state. A block owns 64 columns of a run of channels (sweep.cuh). A
// thread takes one quad of every 16th row, eight rows at a time, and the threads' sums are added
// after one block barrier at the end. All arithmetic is float32.
#pragma once

#include "recurrent/sweep.cuh"

namespace recurrent::one_token {

constexpr int kQuads = 16, kRows = 16, kDepth = 8;
constexpr int kThreads = kQuads * kRows;

struct Shared {
  Quad sums[kRows][kQuads];
};

struct Factors {
  float reader, decay, key;
};

// start(slab) is called after the PDL wait and returns the rule: (channel, its q) -> Factors.
template <class Config, class Start>
DEVICE void run(const Sweep<Config>& call, Start start) {
  const Slab<Sweep<Config>, 4 * kQuads> slab(call);
  const int quad = threadIdx.x % kQuads, row = threadIdx.x / kQuads;
  const int first = slab.first_column + 4 * quad;
  const int channels = first < call.columns ? slab.channels : 0;
  const auto query = call.query[slab.batch][slab.head][0];
  const auto state_in = slab.state_in();
  const auto state_out = slab.state_out();
  if (Config::kVectorized && call.state_in.data &&
      int(threadIdx.x) < min(kDepth * kRows, slab.channels)) {
    const int columns = min(4 * kQuads, call.columns - slab.first_column);
    ptx::prefetch_to_l2(state_in[threadIdx.x].data + slab.first_column, 4 * columns);
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const auto rule = start(slab);
  const Quad value = common::load_quad(call.value[slab.batch][slab.head][0], first, call.columns);
  Quad sum = {};
  for (int top = row; top - row < slab.channels; top += kDepth * kRows) {
    // All rows are loaded before any is stored. The two states may alias, so the compiler cannot
    // reorder these itself.
    Quad state[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int l = top + i * kRows;
      if (call.state_in.data && l < channels) {
        state[i] = common::load_quad(common::quads_of<Config::kVectorized>(state_in[l]), first,
                                     call.columns);
      }
    }
    // The 16 threads of a row all need its factors. Each computes those of one of the eight rows,
    // and shuffles hand them round.
    const int own_channel =
        slab.first_channel + min(top + quad % kDepth * kRows, slab.channels - 1);
    const Factors held = rule(own_channel, common::widen(query[own_channel]));
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int l = top + i * kRows;
      const auto of_row = [&](float x) {
        return __shfl_sync(common::kAllLanes, x, lane() / kQuads * kQuads + i);
      };
      const Factors factors = {of_row(held.reader), of_row(held.decay), of_row(held.key)};
      if (l >= channels) continue;
      add_scaled(sum, factors.reader, state[i]);
      Quad next = {};
      add_scaled(next, factors.key, value);
      add_scaled(next, factors.decay, state[i]);
      if (call.state_out.data) {
        common::store_quad(common::quads_of<Config::kVectorized>(state_out[l]), first, call.columns,
                           next);
      }
    }
  }

  auto& sums = ptx::shared_memory<Shared>().sums;
  sums[row][quad] = sum;
  __syncthreads();
  if (row > 0 || first >= call.columns) return;
#pragma unroll
  for (int r = 1; r < kRows; ++r) add_scaled(sum, 1.f, sums[r][quad]);
  reinterpret_cast<Quad&>(slab.part()[0][first]) = sum;
}

// Recurrent attention: rho = d (rho + q (x) v).
template <class Config>
DEVICE void run_attention(const Sweep<Config>& call) {
  run(call, [&](const auto& slab) {
    const float d = call.decay.heads.data ? call.decay.heads.load(slab.head) : 1.f;
    return [d](int, float q) { return Factors{q, d, d * q}; };
  });
}

}  // namespace recurrent::one_token
