// The pairs of tokens within a chunk, which the warps by channel add to what the state gives.
#pragma once

#include "rwkv8/channel.cuh"

namespace rwkv8 {

// The weights of reading rows within a chunk: sum over channels of c_i d^(i - 1 - j) k_j for j < i.
//
// That is no matrix product as it stands, and d^i d^-j would overflow. But pairs that lie on either
// side of a pivot can share the power at the pivot, and four levels of pivots cover all pairs.
template <int kLimbs>
struct Scores {
  static constexpr int kAtOnce = kLimbs == 1 ? 4 : 2;
  union {
    common::SharedBlocks<kLimbs> levels[kAtOnce];
    Parked spare[2];  // between two calls of `compute`
  };
  common::Block<kLimbs> of_lane[32];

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
          // Only the last level leaves the two 8 x 8 squares on the diagonal.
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

// Reading columns within a chunk: calls visit(i, the sum over j < i of (y_i . x_j) d^(i - 1 - j)
// k_j). `agreements(i, n)` gives y_i . x_j for four j from 4n on. The steps before i's own four are
// decayed once for all of those, which saves their pairs a multiplication each.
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
        const Dual reach = power[3 - j % 4];
        decayed[j] =
            j + 4 < i ? decayed[j].times(power[4]) : Dual{k[j] * reach.value, k[j] * reach.slope};
      }
      sum.value = fmaf(agreement, decayed[j].value, sum.value);
      if (j + 1 < i / 4 * 4) sum.slope = fmaf(agreement, decayed[j].slope, sum.slope);
    }
    visit(i, sum);
  }
}

// What the patches find by reading their columns, for each step: S y_i for each channel, in two
// blocks. A third block holds y_i . x_j.
template <int kPatches, int kBlocks>
struct Findings {
  common::Quad of_patch[kPatches][16 * kBlocks][kChunk / 4];

  DEVICE void store(int patch, const Accumulator (&blocks)[kBlocks]) {
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      const int block = i / 4, e = i % 4 * 2, j = common::fragment_column(e);
      float& place = quad(patch, 16 * block, common::fragment_row(e), j / 4).at[j % 4];
      reinterpret_cast<common::Vector<float, 2>&>(place) = {blocks[block].value[e],
                                                            blocks[block].value[e + 1]};
    }
  }

  // These two come after a barrier, and add up the patches.
  DEVICE void load(Steps& of_channel) {
#pragma unroll
    for (int j = 0; j < kChunk / 4; ++j) {
      const common::Quad sum = total(0, lane(), j);
#pragma unroll
      for (int i = 0; i < 4; ++i) of_channel[4 * j + i] = sum.at[i];
    }
  }

  // Calls visit(i, n, quad) for the lane's share of them, and returns the function for all.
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
  // Swizzled, so that neither half a warp's pairs nor the quads of eight rows share a bank.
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
