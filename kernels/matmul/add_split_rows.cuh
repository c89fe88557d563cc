// add_splits.cuh for a row epilogue (rows.cuh). The parts are float32.
//
// A row has Config::kThreadsEach threads of one block, which add up and store a quad each. After a
// barrier, their first warp finishes it.
#pragma once

#include "matmul/add_splits.cuh"
#include "matmul/rows.cuh"

namespace matmul::add_split_rows {

using add_splits::Call;
using add_splits::kThreads;

template <class Config>
DEVICE void run(const Call<Config>& call) {
  constexpr int kColumns = Config::Epilogue::kColumns, kThreadsEach = Config::kThreadsEach;
  constexpr int kWarpsEach = kThreadsEach / 32;
  static_assert(kThreadsEach % 32 == 0 && kThreads % kThreadsEach == 0);
  static_assert(kColumns <= 4 * kThreadsEach);
  const u32 warp = common::warp(), line = kThreads / kThreadsEach * blockIdx.x + warp / kWarpsEach;
  const u32 matrix = line / call.rows;
  const int row = line % call.rows, inner = matrix % call.inners, outer = matrix / call.inners;
  const bool inside = outer < call.outers;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (const int n = threadIdx.x % kThreadsEach * 4; inside && n < kColumns) {
    common::Quad total = {};
#pragma unroll 8
    for (int split = 0; split < call.splits; ++split)
      add_scaled(total, 1.f, (const common::Quad&)call.parts[split][outer][inner][row][n]);
    common::store_rounded(call.c[outer][inner][row], n, kColumns, total);
  }
  __syncthreads();
  if (inside && warp % kWarpsEach == 0)
    call.epilogue.template finish<1>(outer, inner, row, row + 1);
}

}  // namespace matmul::add_split_rows
