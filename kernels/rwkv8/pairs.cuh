// The terms between pairs of tokens in the same chunk. The state holds only earlier chunks, so the
// channel warps compute these separately. The letters are those of sweep.cuh.
#pragma once

#include "rwkv8/channel.cuh"

namespace rwkv8 {

// The weights with which step i reads the rows that an earlier step j of its chunk wrote:
//
//     score[i][j] = sum over channels of c_i d^(i - 1 - j) k_j          for j < i
//
// That is not a matrix product as it stands, and factoring the power as d^i d^-j would overflow.
// But if a pivot lies between j and i, the power splits there into two with no negative exponent.
// Pivots in the middle of every 2, 4, 8 and 16 steps cover all pairs, with one matrix product for
// each of these four levels.
template <int kLimbs>
struct Scores {
  static constexpr int kAtOnce = kLimbs == 1 ? 4 : 2;
  union {
    common::SharedBlocks<kLimbs> levels[kAtOnce];
    SharedSteps spare[2];  // free for the caller between calls of `compute`
  };
  common::Block<kLimbs> of_lane[32];  // the result, as each lane's fragment

  DEVICE void compute(const Steps& c, const Steps& k, float decay) {
    float power[kChunk / 2] = {1.f};
#pragma unroll
    for (int i = 1; i < kChunk / 2; ++i) power[i] = power[i - 1] * decay;
    Accumulator scores = {};
#pragma unroll
    for (int first = 0; first < 4; first += kAtOnce) {
      __syncwarp();
#pragma unroll
      for (int level = first; level < first + kAtOnce; ++level) {
        const int half = 1 << level;
        Steps to_pivot;
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          to_pivot[i] = i & half ? c[i] * power[i % half] : k[i] * power[half - 1 - i % half];
        }
        levels[level - first].write(to_pivot);
      }
      __syncwarp();
#pragma unroll
      for (int level = first; level < first + kAtOnce; ++level) {
        const auto low = levels[level - first].template load<true>(0);
        const auto high = levels[level - first].template load<true>(1);
        const Accumulator all = product(high, high, product(low, low));
        scores = common::make_block([&](int e) {
          // Only the last level has pairs outside the two 8 x 8 squares on the diagonal.
          const bool across = common::row_slot(e) != e / 4;
          if (across) return level == 3 && e < 4 ? all.value[e] : 0.f;
          const int i = lane() / 4, j = common::fragment_column(e % 2);
          return level < 3 && j < i && (i ^ j) >> level == 1 ? all.value[e] : scores.value[e];
        });
      }
    }
    of_lane[lane()] = common::Block<kLimbs>::of(scores);
    __syncwarp();
  }
};

// Reads the columns that earlier steps of the chunk wrote. For each step i, calls visit(i, sum)
// with
//
//     sum = sum over j < i of (y_i . x_j) d^(i - 1 - j) k_j
//
// agreements(i, n) returns y_i . x_j for j = 4n to 4n + 3. Steps go in groups of four. The keys of
// earlier groups are decayed once for all of i's group, which saves a multiplication for each pair.
template <class Agreements, class Visit>
DEVICE void read_earlier_steps(const Steps& k, float decay, Agreements agreements, Visit visit) {
  Dual power[5] = {{1.f}, {decay, 1.f}}, decayed[kChunk];
#pragma unroll
  for (int n = 2; n < 5; ++n) power[n] = power[n - 1].decayed(decay);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    Dual sum = {0.f};
#pragma unroll
    for (int j = 0; j < i; ++j) {
      const float agreement = common::Quad(agreements(i, j / 4)).at[j % 4];
      if (j / 4 == i / 4) {
        if (j > 0) sum = sum.decayed(decay);
        sum.value = fmaf(agreement, k[j], sum.value);
        continue;
      }
      if (i % 4 == 0) {
        const Dual factor = power[3 - j % 4];
        decayed[j] = j + 4 < i ? decayed[j].times(power[4])
                               : Dual{k[j] * factor.value, k[j] * factor.derivative};
      }
      sum.value = fmaf(agreement, decayed[j].value, sum.value);
      if (j + 1 < i / 4 * 4)
        sum.derivative = fmaf(agreement, decayed[j].derivative, sum.derivative);
    }
    visit(i, sum);
  }
}

// Passes each patch's share of S y_i from the column warps to a channel warp. The first two blocks
// of 16 x 16 hold it as [channel, step]. A third block, if there is one, holds y_i . x_j.
template <int kPatches, int kBlocks>
struct ColumnReads {
  common::Quad of_patch[kPatches][16 * kBlocks][kChunk / 4];

  DEVICE void store(int patch, const Accumulator (&blocks)[kBlocks]) {
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      const int block = i / 4, e = i % 4 * 2, j = common::fragment_column(e);
      float& target = quad(patch, 16 * block, common::fragment_row(e), j / 4).at[j % 4];
      reinterpret_cast<common::Vector<float, 2>&>(target) = {blocks[block].value[e],
                                                             blocks[block].value[e + 1]};
    }
  }

  // Loads S y_i for the lane's channel, summed over the patches. A barrier must separate `store`
  // from this and from `agreements`.
  DEVICE void load(Steps& of_channel) {
#pragma unroll
    for (int j = 0; j < kChunk / 4; ++j) {
      const common::Quad sum = total(0, lane(), j);
#pragma unroll
      for (int i = 0; i < 4; ++i) of_channel[4 * j + i] = sum.at[i];
    }
  }

  // Sums y_i . x_j over the patches, and calls visit(i, n, quad) for the lane's share of the sums.
  // Returns the `agreements` function that read_earlier_steps takes.
  template <class Visit>
  DEVICE auto agreements(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane() % 16, j = lane() / 16 * 2 + i;
      const common::Quad sum = total(kSlab, row, j);
      quad(0, kSlab, row, j) = sum;
      visit(row, j, sum);
    }
    __syncwarp();
    return [this](int i, int n) -> const common::Quad& { return quad(0, kSlab, i, n); };
  }

 private:
  // Swizzled, to avoid bank conflicts both when half a warp stores pairs and when eight rows load
  // quads.
  DEVICE common::Quad& quad(int patch, int top, int row, int j) {
    return of_patch[patch][top + row][j ^ (row / 2 % 2 * 2 + row / 4 % 2)];
  }

  DEVICE common::Quad total(int top, int row, int j) {
    common::Quad sum = quad(0, top, row, j);
#pragma unroll
    for (int patch = 1; patch < kPatches; ++patch) {
      const common::Quad more = quad(patch, top, row, j);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.at[i] += more.at[i];
    }
    return sum;
  }
};

}  // namespace rwkv8
