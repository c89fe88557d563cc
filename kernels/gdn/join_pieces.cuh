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
// All blocks of a head need all of A, which would make L2 the limit. So each block of a cluster
// loads a share for all of them, a few steps ahead.
#pragma once

#include "common/block.cuh"
#include "common/ring.cuh"
#include "common/view.cuh"
#include "ptx/barrier.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/pdl.cuh"

namespace gdn::join_pieces {

using common::Accumulator;
using common::lane;
using common::Quad;

constexpr int kSize = 128, kWarps = kSize / 16, kThreads = 32 * kWarps;
constexpr int kStages = 3, kClusterBlocks = 4;

// A state, [value, key]. A is stored as the state that it is of the identity.
struct Matrix {
  float at[kSize][kSize];
};

struct Call {
  common::View<const Matrix, 3> linear;  // [sequence, step, head]
  common::View<Matrix, 3> states;        // the state before the first step, and then each step's B
  int heads, steps;
};

// The padding spreads the lanes' reads over the banks.
struct Staged {
  struct alignas(16) FourRows {
    float at[4][kSize], padding[8];
  } groups[kSize / 4];

  DEVICE const float& at(int row, int column) const { return groups[row / 4].at[row % 4][column]; }

  // Each warp of the cluster loads one group.
  DEVICE void start_loading(const Matrix& source, int warp, ptx::Mbarrier& full) {
    static_assert(kWarps * kClusterBlocks == kSize / 4);
    const int group = blockIdx.x % kClusterBlocks * kWarps + warp;
    if (warp == 0) ptx::arrive_expecting(full, sizeof(Matrix));
    ptx::multicast_bytes(groups[group].at, source.at[4 * group], sizeof(FourRows::at), full,
                         (1 << kClusterBlocks) - 1);
  }
};

struct Shared {
  Staged linear[kStages];
  common::Block<3> state[2][kWarps][32];  // in turns, so that a step needs only one barrier
  common::ClusterRing<kStages> full;
};

// So that loads are wide, places i and i + 8 along a block's keys stand for keys 2i and 2i + 1. A
// lane's four columns are then a quad of keys, and its two rows a pair.
DEVICE int key_in_quad(int element) { return element % 2 * 2 + element / 4; }

// Both rows of the lane's quads, as a block.
DEVICE Accumulator block_of(const Quad& upper, const Quad& lower) {
  return common::make_block(
      [&](int e) { return (common::row_slot(e) ? lower : upper).at[key_in_quad(e)]; });
}

// Block j of the warp's 16 rows of A, or of A^T.
template <bool kReverse>
DEVICE common::Block<2> load_block(const Staged& linear, int warp, int j) {
  const int row = 16 * warp + lane() / 4 * 2, column = 16 * j + lane() % 4 * 4;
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
  return common::Block<2>::of(block_of(rows[0], rows[1]));
}

// sum + the state times the warp's rows of A. Four sums keep the tensor cores from waiting.
DEVICE Accumulator add_product(const Accumulator& sum, const common::Block<3> (&state)[kWarps][32],
                               const common::Block<2> (&linear)[kWarps]) {
  Accumulator sums[4] = {sum};
#pragma unroll
  for (int n = 0; n < 4 * kWarps; ++n) {
    // Each limb of the state meets A's first, and then its first limb A's second.
    const int j = n % kWarps, pair = n / kWarps;
    const common::Operand right = common::swap_corners(linear[j].limb[pair / 3]);
    sums[j % 4] = ptx::mma<BFloat16>(state[j][lane()].limb[pair % 3], right, sums[j % 4]);
  }
  return common::make_block([&](int e) {
    return (sums[0].value[e] + sums[1].value[e]) + (sums[2].value[e] + sums[3].value[e]);
  });
}

template <bool kReverse>
DEVICE void run(const Call& call) {
  Shared& shared = ptx::shared_memory<Shared>();
  const int warp = common::warp();
  const int head = blockIdx.x / kWarps % call.heads, sequence = blockIdx.x / kWarps / call.heads;
  const auto quad = [&](int step, int row_slot) -> Quad& {
    const int value = blockIdx.x % kWarps * 16 + lane() / 4 + 8 * row_slot;
    return (Quad&)call.states[sequence][step][head].at[value][16 * warp + lane() % 4 * 4];
  };
  const auto start_loading = [&](int step) {
    if (step < call.steps && ptx::is_elected()) {
      const Matrix& source = call.linear[sequence][step][head];
      shared.linear[step % kStages].start_loading(source, warp, shared.full[step]);
    }
  };
  if (threadIdx.x < kStages) ptx::mbarrier_init(shared.full[threadIdx.x], 1);
  ptx::fence_mbarrier_init();
  ptx::cluster_sync();
  // The next launch reads its tokens beside this one, so all earlier kernels must have ended.
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const auto load_state = [&](int step) {
    const Quad upper = quad(step, 0), lower = quad(step, 1);
    return block_of(upper, lower);
  };
  Accumulator state = load_state(0), constant = load_state(1);
  for (int step = 0; step < kStages; ++step) start_loading(step);
#pragma unroll 1
  for (int step = 0; step < call.steps; ++step) {
    auto& before = shared.state[step % 2];
    before[warp][lane()] = common::Block<3>::of(state);
    state = constant;
    common::Block<2> linear[kWarps];
    shared.full.wait(step);
#pragma unroll
    for (int j = 0; j < kWarps; ++j)
      linear[j] = load_block<kReverse>(shared.linear[step % kStages], warp, j);
    __syncthreads();
    if (step + kStages < call.steps) ptx::cluster_sync();  // all blocks have read this step's A
    start_loading(step + kStages);
    constant = load_state(min(step + 2, call.steps));  // the last step's is not used

    state = add_product(state, before, linear);
    Quad after[2];
#pragma unroll
    for (int e = 0; e < 8; ++e) after[common::row_slot(e)].at[key_in_quad(e)] = state.value[e];
    quad(step + 1, 0) = after[0], quad(step + 1, 1) = after[1];
  }
  ptx::cluster_sync();  // no block may exit while its copies are on their way
}

}  // namespace gdn::join_pieces
