// The baseline for the forward products: dp4a over packed words, read straight from device memory.
//
// The parameters are those of matmul/product.cuh, where a term is a word of four codes. A block
// owns 128 columns of one row, and a thread one output.
#pragma once

#include "matmul/product.cuh"
#include "ptx/math.cuh"
#include "ptx/pdl.cuh"

namespace lowbit::raw_dp4a {

template <class Config>
DEVICE void run(const matmul::Call<Config>& call) {
  const matmul::Tile<Config, 1> tile(call, blockIdx.x);
  const int column = tile.column + threadIdx.x;
  ptx::wait_for_previous_kernel();
  if (column >= call.columns) return;
  int sum = 0;
  for (int addend = 0; addend < call.addends; ++addend) {
    const auto a = call.a[tile.outer][tile.inner][addend][tile.row];
    const auto b = call.b[tile.outer][tile.inner][addend][column];
    for (int word = 0; word < call.terms; ++word) sum = ptx::dp4a(a[word], b[word], sum);
  }
  float result;
  if constexpr (matmul::kScalesRows<typename Config::Epilogue>) {
    const float scale = call.epilogue.row_scales[tile.outer][tile.row];
    result = call.epilogue.rest.start_single()(ptx::multiply(float(sum), scale));
  } else {
    result = call.epilogue.start_single()(sum);
  }
  call.c[0][tile.outer][tile.inner][tile.row][column] = result;
}

}  // namespace lowbit::raw_dp4a
