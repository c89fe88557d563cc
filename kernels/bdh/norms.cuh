// The layer's norms: LN(source) or, with Config::kResidual, LN(x + LN(source)). With
// Config::kBackward, the gradients of that. A warp owns a row, and there is no barrier.
#pragma once

#include "bdh/layer_norm.cuh"
#include "common/view.cuh"
#include "ptx/pdl.cuh"

namespace bdh::norms {

using common::View;

constexpr int kWarps = 8, kThreads = 32 * kWarps;

// Each array is [batch, head, token, column].
template <class Config>
struct Call {
  View<const typename Config::Source, 4> source;
  View<const typename Config::Given, 4> x, grad;
  View<typename Config::Output, 4> out;  // the result, or the gradient of `source`
  View<float, 4> grad_x;
  int rows, heads, tokens;
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kWidth = Config::kWidth;
  const u32 row = blockIdx.x * kWarps + common::warp(), matrix = row / call.tokens;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (row >= u32(call.rows)) return;
  const auto own = [&](auto array) {
    return array[matrix / call.heads][matrix % call.heads][row % call.tokens];
  };
  const auto read = [&](auto array) { return widened(own(array)); };
  const auto write = [&](auto array, auto values) {
    const auto target = own(array);
    each_column<kWidth>([&](int i) { target.store_if(true, i, values(i)); });
  };

  const auto normalized = layer_norm<kWidth>(read(call.source));
  if constexpr (!Config::kResidual && !Config::kBackward) {
    write(call.out, normalized);
  } else if constexpr (!Config::kResidual) {
    write(call.out, normalized.backward(read(call.grad)));
  } else if constexpr (!Config::kBackward) {
    write(call.out, residual_norm<kWidth>(read(call.x), normalized));
  } else {
    const auto grad_sum = residual_norm<kWidth>(read(call.x), normalized).backward(read(call.grad));
    write(call.out, normalized.backward(grad_sum));
    write(call.grad_x, grad_sum);
  }
}

}  // namespace bdh::norms
