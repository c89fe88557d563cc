// Finds the states between the pieces of a split sequence.
//
// The rule is affine in the state: a piece turns S into A S + B, and in reverse dS into A^T dS + B.
// Scans have found B by starting from zero, and A by starting from the identity with V = 0. This
// turns each B into the state after its piece.
//
// A block owns 16 value columns of one head and walks the pieces in order. Warp w computes keys 16w
// to 16w + 15 of each state, and gives them to the others through shared memory. Sums are float32.
// The state enters them exactly, as three bfloat16 limbs, and A as two.
//
// A comes through shared memory, a few steps ahead. Plain loads would be limited by L1, of which
// the scans leave little.
#pragma once

#include "common/block.cuh"
#include "common/ring.cuh"
#include "common/view.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"

namespace gdn::join_pieces {

using common::Accumulator;
using common::lane;
using common::Quad;

constexpr int kSize = 128, kWarps = kSize / 16, kThreads = 32 * kWarps;
constexpr int kStages = 3;

// A state, [value, key]. A is stored as the state that it is of the identity.
struct Matrix {
  float at[kSize][kSize];
};

struct Call {
  common::View<const Matrix, 3> linear;  // [sequence, step, head]
  common::View<Matrix, 3> states;        // the state before the first step, and then each step's B
  int heads, steps;
};

// Each lane of warp 0 loads four rows. The padding spreads the lanes' later reads over the banks.
struct Staged {
  struct alignas(16) FourRows {
    float at[4][kSize], padding[8];
  } groups[kSize / 4];

  DEVICE const float& at(int row, int column) const { return groups[row / 4].at[row % 4][column]; }

  DEVICE void start_loading(const Matrix& source, ptx::Mbarrier& full) {
    ptx::arrive_expecting(full, sizeof(FourRows::at));
    ptx::load_bytes(groups[lane()].at, source.at[4 * lane()], sizeof(FourRows::at), full);
  }
};

struct Shared {
  Staged linear[kStages];
  common::Block<3> state[2][kWarps][32];  // in turns, so that a step needs only one barrier
  common::BarrierRing<kStages> full;
};

// So that loads are wide, places i and i + 8 along a block's keys stand for keys 2i and 2i + 1. A
// lane's four columns are then a quad of keys, and its two rows a pair.
DEVICE int key_in_quad(int element) { return element % 2 * 2 + element / 4; }

// Both rows of the lane's quads, as a block.
DEVICE Accumulator block_of(const Quad& upper, const Quad& lower) {
  return common::make_block(
      [&](int e) { return (common::row_slot(e) ? lower : upper).at[key_in_quad(e)]; });
}

// The warp's 16 rows of A, or of A^T.
template <bool kReverse>
DEVICE void load_rows(Accumulator (&blocks)[kWarps], const Staged& linear) {
  const int row = 16 * common::warp() + lane() / 4 * 2;
#pragma unroll
  for (int j = 0; j < kWarps; ++j) {
    const int column = 16 * j + lane() % 4 * 4;
    Quad rows[2];
#pragma unroll
    for (int i = 0; i < (kReverse ? 2 : 4); ++i) {
      if constexpr (kReverse) {
        rows[i] = (const Quad&)linear.at(row + i, column);
      } else {
        const auto pair = (const common::Vector<float, 2>&)linear.at(column + i, row);
        rows[0].at[i] = pair.at[0], rows[1].at[i] = pair.at[1];
      }
    }
    blocks[j] = block_of(rows[0], rows[1]);
  }
}

template <bool kReverse>
DEVICE void run(const Call& call) {
  Shared& shared = ptx::shared_memory<Shared>();
  const int head = blockIdx.x / kWarps % call.heads, sequence = blockIdx.x / kWarps / call.heads;
  const auto quad = [&](int step, int row_slot) -> Quad& {
    const int value = blockIdx.x % kWarps * 16 + lane() / 4 + 8 * row_slot;
    return (Quad&)call.states[sequence][step][head].at[value][16 * common::warp() + lane() % 4 * 4];
  };
  const auto start_loading = [&](int step) {
    if (step < call.steps && common::warp() == 0)
      shared.linear[step % kStages].start_loading(call.linear[sequence][step][head],
                                                  shared.full[step]);
  };
  if (threadIdx.x < kStages) ptx::mbarrier_init(shared.full[threadIdx.x], 32);
  ptx::fence_async_proxy();
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int step = 0; step < kStages; ++step) start_loading(step);

  const auto load_state = [&](int step) { return block_of(quad(step, 0), quad(step, 1)); };
  Accumulator state = load_state(0), constant = load_state(1);
  for (int step = 0; step < call.steps; ++step) {
    auto& before = shared.state[step % 2];
    before[common::warp()][lane()] = common::Block<3>::of(state);
    state = constant;
    if (step + 1 < call.steps) constant = load_state(step + 2);

    Accumulator linear[kWarps];
    common::Block<2> limbs[kWarps];
    shared.full.wait(step);
    load_rows<kReverse>(linear, shared.linear[step % kStages]);
#pragma unroll
    for (int j = 0; j < kWarps; ++j) limbs[j] = common::Block<2>::of(linear[j]);
    __syncthreads();
    start_loading(step + kStages);
#pragma unroll
    for (int j = 0; j < kWarps; ++j) state = common::product(before[j][lane()], limbs[j], state);

    Quad after[2];
#pragma unroll
    for (int e = 0; e < 8; ++e) after[common::row_slot(e)].at[key_in_quad(e)] = state.value[e];
    quad(step + 1, 0) = after[0], quad(step + 1, 1) = after[1];
  }
}

}  // namespace gdn::join_pieces
