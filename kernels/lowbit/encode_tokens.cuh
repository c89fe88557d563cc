// `quantize` with a scale for each token of x [B,H,T,E], taken over its heads and channels:
//
//     scale = max((sum or maximum of |x|) / divisor, 1e-8)          code = rule(x, scale)
//
// A team of one to sixteen warps owns a token, and takes its quads in rounds of kHeld a thread. The
// last round stays in registers while the scale is found, so a token of one round is read once.
// Earlier rounds are read again, backwards, from L2. The one block barrier joins a team's warps.
// The order of the additions depends only on H and E.
#pragma once

#include "common/packed.cuh"
#include "common/warp.cuh"
#include "lowbit/encode.cuh"
#include "ptx/shared.cuh"

namespace lowbit::encode_tokens {

constexpr int kThreads = 512;
constexpr int kHeld = 8;

struct Shared {
  double of_warp[kThreads / 32];
};

template <class Config>
struct Call {
  common::View<const typename Config::Element, 4> x;  // [batch, token, head, channel]
  common::View<i8, 4> codes;
  float* scales;
  double divisor;
  float limit;
  int all_tokens, tokens, heads, channels;
  int log2_team;  // of its threads
};

// Calls visit(i, head, first channel) for the thread's quads of a round. Each head's last quad may
// be short. Stepping from one quad to the next saves a division for each.
template <class Config, class Visit>
DEVICE void each_quad(const Call<Config>& call, u32 heads, int round, Visit visit) {
  const u32 team = 1 << call.log2_team, of_head = max(common::ceil_div(call.channels, 4), 1);
  const u32 first = round * kHeld * team + (threadIdx.x & (team - 1));
  u32 head = first / of_head, quad = first % of_head;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (head < heads) visit(i, head, 4 * quad);
    head += team / of_head;
    quad += team % of_head;
    if (quad >= of_head) quad -= of_head, ++head;
  }
}

// The sum of magnitudes in float64, or the maximum of their bits.
DEVICE double combine(double a, double b) { return a + b; }
DEVICE u32 combine(u32 a, u32 b) { return max(a, b); }

template <class Total>
DEVICE Total combine_team(Total x, int log2_team) {
  Total* of_warp = reinterpret_cast<Total*>(ptx::shared_memory<Shared>().of_warp);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    x = combine(x, __shfl_xor_sync(common::kAllLanes, x, distance));
  }
  if (log2_team == 5) return x;
  if (common::lane() == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  const int warps = 1 << (log2_team - 5), first = threadIdx.x / 32 & -warps;
  x = of_warp[first + (common::lane() & (warps - 1))];
  for (int distance = 1; distance < warps; distance *= 2) {
    x = combine(x, __shfl_xor_sync(common::kAllLanes, x, distance));
  }
  return x;
}

template <class Config>
DEVICE float scale_of(const Call<Config>& call, double sum) {
  return clamp_scale(float(sum / call.divisor));
}

template <class Config>
DEVICE float scale_of(const Call<Config>& call, u32 largest) {
  return clamp_scale(ptx::divide(__uint_as_float(largest), call.limit));
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Quad = common::Packed<typename Config::Element, 4>;
  const u32 token = blockIdx.x * (kThreads >> call.log2_team) + (threadIdx.x >> call.log2_team);
  const u32 heads = token < u32(call.all_tokens) ? call.heads : 0;
  const u32 batch = token / call.tokens, position = token % call.tokens;
  const int quads = call.heads * common::ceil_div(call.channels, 4);
  const int last_round = max(quads - 1, 0) / kHeld >> call.log2_team;
  Quad held[kHeld];
  const auto load = [&, x = call.x[batch][position]](int round) {
#pragma unroll
    for (Quad& quad : held) quad = {};
    each_quad(call, heads, round, [&](int i, u32 head, int first) {
      held[i] = Quad::template load<Config::kVectorized>(x[head], first, call.channels);
    });
  };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  Choose<Config::kMax, u32, double> total = 0;
  for (int round = 0; round <= last_round; ++round) {
    load(round);
#pragma unroll
    for (int i = 0; i < 4 * kHeld; ++i) {
      const u32 bits = magnitude_bits(held[i / 4][i % 4]);
      if constexpr (Config::kMax) {
        total = combine(total, bits);
      } else {
        total += __uint_as_float(bits);
      }
    }
  }
  const float scale = scale_of(call, combine_team(total, call.log2_team));
  if (token < u32(call.all_tokens) && (threadIdx.x & ((1 << call.log2_team) - 1)) == 0) {
    call.scales[token] = scale;
  }

  const auto target = call.codes[batch][position];
  for (int round = last_round; round >= 0; --round) {
    if (round < last_round) load(round);
    each_quad(call, heads, round, [&](int i, u32 head, int first) {
      common::Vector<i8, 4> codes;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        codes.at[j] = encode::code_of<Config::kRule>(held[i][j], scale, call.limit);
      }
      common::store_quad(common::quads_of<Config::kVectorized>(target[head]), first, call.channels,
                         codes);
    });
  }
}

}  // namespace lowbit::encode_tokens
