// Copies a weight so that its terms are dense and each row is padded with zeros to a multiple of 16
// bytes. The kernels on int8 tensor cores and dp4a take it only in that layout. A block owns 64
// rows by 64 terms of one head.
#pragma once

#include "common/warp.cuh"
#include "matmul/loader.cuh"
#include "ptx/pdl.cuh"

namespace lowbit::relayout {

constexpr int kThreads = 256;
constexpr int kSide = 64;

struct Call {
  common::View<const i8, 3> source;  // [head, row, term]
  common::View<i8, 3> target;
  int rows, terms;
};

DEVICE void run(const Call& call) {
  using Loader = matmul::Loader<i8, matmul::kAlongRows, kSide, kSide / 16, 16, kThreads>;
  const u32 down = common::ceil_div(call.rows, kSide), across = common::ceil_div(call.terms, kSide);
  const int head = blockIdx.x / down / across;
  const int first_row = blockIdx.x % down * kSide, first_term = blockIdx.x / down % across * kSide;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  Loader loader;
  loader.fetch(call.source[head].from(first_row), call.rows - first_row, first_term, call.terms);
  loader.deliver([&](int r, int v, const Loader::Vector& vector) {
    const int row = first_row + r, term = first_term + 16 * v;
    if (row < call.rows && term < call.terms)
      (Loader::Vector&)call.target[head][row][term] = vector;
  });
}

}  // namespace lowbit::relayout
