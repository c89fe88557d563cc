// Finishes a split product (product.cuh): c = epilogue(sum over splits of parts[split]).
//
// A thread owns one quad of c and adds the parts in order. Integer parts are added in 64 bits, so a
// sum of any length is exact; others are added in float32.
#pragma once

#include "matmul/product.cuh"
#include "ptx/pdl.cuh"

namespace matmul::add_splits {

constexpr int kThreads = 256;

template <class Config>
struct Call {
  // The rows of `parts` are dense, aligned and padded to a multiple of four.
  common::View<const typename Config::Sum, 5> parts;  // [split, outer, inner, row, column]
  common::View<typename Config::Output, 4> c;
  int splits, outers, inners, rows, columns;
  typename Config::Epilogue epilogue;
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  using Sum = typename Config::Sum;
  const u32 quads = common::ceil_div(call.columns, 4);
  const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x;
  const u32 line = index / quads, matrix = line / call.rows;
  const int first = 4 * (index - u64(line) * quads), row = line % call.rows;
  const int inner = matrix % call.inners, outer = matrix / call.inners;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (outer >= call.outers) return;
  const auto store = start_rows(call.epilogue, outer, inner, row, 1);
  const float scale = row_scale(store, 0);
  common::Vector<Choose<kSame<Sum, int>, i64, float>, 4> total = {};
#pragma unroll 8
  for (int split = 0; split < call.splits; ++split) {
    const auto part = (const common::Vector<Sum, 4>&)call.parts[split][outer][inner][row][first];
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
  }
  finish(store, call.c[outer][inner][row], first, call.columns, total, scale);
}

}  // namespace matmul::add_splits
