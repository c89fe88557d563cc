// Adds up the parts that token.cuh leaves, and then takes LN(a) or LN(x + LN(z)). A block owns
// a row. Its groups of threads share out the parts, and meet at two barriers for each 256 columns.
#pragma once

#include "bdh/layer_norm.cuh"
#include "common/view.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared.cuh"

namespace bdh::token_norm {

using common::Quad;
using common::View;

constexpr int kGroups = 16, kColumns = 256, kThreads = kGroups * kColumns / 4;

template <class Config>
struct Shared {
  Quad sums[kGroups][kColumns / 4];
  float row[common::ceil_div(Config::kWidth, kColumns) * kColumns];
};

template <class Config>
struct Call {
  View<const float, 3> parts;  // [row, part, column], in whole, aligned quads
  View<const typename Config::Element, 2> x;
  View<typename Config::Element, 2> out;
  int count;  // of the parts
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kWidth = Config::kWidth;
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const int group = threadIdx.x / (kColumns / 4), quad = threadIdx.x % (kColumns / 4);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int left = 0; left < kWidth; left += kColumns) {
    Quad sum = {};
#pragma unroll 8
    for (int part = group; part < call.count && left + 4 * quad < kWidth; part += kGroups) {
      add_scaled(sum, 1.f, (const Quad&)call.parts[blockIdx.x][part].data[left + 4 * quad]);
    }
    shared.sums[group][quad] = sum;
    __syncthreads();
    if (threadIdx.x < kColumns) {
      float total = 0.f;
#pragma unroll
      for (const auto& sums : shared.sums) total += sums[threadIdx.x / 4].at[threadIdx.x % 4];
      shared.row[left + threadIdx.x] = total;
    }
    __syncthreads();
  }
  if (common::warp() > 0) return;

  const auto write = [&](auto values) {
    each_column<kWidth, kColumns>(
        [&](int i) { call.out[blockIdx.x].store_if(true, i, values(i)); });
  };
  const auto normalized = layer_norm<kWidth, kColumns>([&](int i) { return shared.row[i]; });
  if constexpr (Config::kResidual) {
    write(residual_norm<kWidth, kColumns>(widened(call.x[blockIdx.x]), normalized));
  } else {
    write(normalized);
  }
}

}  // namespace bdh::token_norm
