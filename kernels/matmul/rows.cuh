// Work on whole rows, such as a norm, inside the tiled_* kernels. A warp takes a row.
//
// A row epilogue derives from RowEpilogue. The sums are stored as they are, and it reads them back
// once all of a row's tiles are in c. It has:
//
//     kColumns                 the length of c's rows
//     rows_at_once(registers)  how many rows a lane can hold in so many registers; 1, 2, 4 or 8
//     finish<kRows>(outer, inner, first, end)
//                              takes kRows rows from `first` on, but none from `end` on
//     arrivals                 a counter for each kCountedRows rows of each matrix; all are zero
//                              before the product, and again after it
//
// Where rows have several tiles, the warp that is the last to store one finishes them. So no block
// waits for another, and the tiles are shared out as in any product. Where the sum is split,
// add_split_rows.cuh finishes the rows.
//
// Any epilogue may also have a method prologue<kRegisters>(warp, warps), which all multiplying
// warps of the grid call before their first tile. It is for rows that only later kernels read.
#pragma once

#include "matmul/product.cuh"
#include "ptx/counter.cuh"
#include "ptx/pdl.cuh"

namespace matmul {

constexpr int kCountedRows = 8;  // the fewest that a warp finishes

struct RowEpilogue {
  static constexpr bool kWholeRows = true;

  DEVICE auto start(int) const {
    return [](auto row, int first, int size, const common::Quad& sums) {
      common::store_rounded(row, first, size, sums);
    };
  }
};

template <class Epilogue, class = const bool>
constexpr bool kFinishesRows = false;
template <class Epilogue>
inline constexpr bool kFinishesRows<Epilogue, decltype(Epilogue::kWholeRows)> = true;

template <class Epilogue, class = void>
constexpr bool kHasPrologue = false;
template <class Epilogue>
inline constexpr bool kHasPrologue<Epilogue, decltype(Epilogue{}.template prologue<64>(0, 0))> =
    true;

// What a main loop's kWarps warps call. With kOwnRows, each stores only its own share of a tile's
// rows. Otherwise they are a whole block, which should leave registers for a second one.
template <int kWarps, bool kOwnRows>
struct RowWork {
  static constexpr int kRegisters = kOwnRows ? 64 : 32;  // for the rows under way

  template <class Epilogue>
  DEVICE static void before_tiles(const Epilogue& epilogue, int warp) {
    if constexpr (kHasPrologue<Epilogue>) {
      ptx::wait_for_previous_kernel();
      epilogue.template prologue<kRegisters>(i64(blockIdx.x) * kWarps + warp,
                                             i64(gridDim.x) * kWarps);
    }
  }

  template <class Config, int kTerms>
  DEVICE static void after_storing(const Tile<Config, kTerms>& tile, int warp) {
    using Epilogue = typename Config::Epilogue;
    if constexpr (kFinishesRows<Epilogue>) {
      constexpr int kRows = Config::kRows / kWarps, kAtOnce = Epilogue::rows_at_once(kRegisters);
      static_assert(kRows % kCountedRows == 0);
      const int top = tile.row + kRows * warp, end = min(top + kRows, tile.call.rows);
      kOwnRows ? __syncwarp() : __syncthreads();
      if (top >= end || !stored_last(tile, top)) return;
#pragma unroll 1
      for (int first = top; first < end; first += kAtOnce)
        tile.call.epilogue.template finish<kAtOnce>(tile.outer, tile.inner, first, end);
    }
  }

 private:
  // Whether this was the last tile of the warp's rows, which start at `top`.
  template <class Config, int kTerms>
  DEVICE static bool stored_last(const Tile<Config, kTerms>& tile, int top) {
    constexpr int kAcross = ceil_div(Config::Epilogue::kColumns, Config::kColumns);
    if (kAcross == 1) return true;
    const Call<Config>& call = tile.call;
    const i64 matrix = i64(tile.outer) * call.inners + tile.inner;
    u32* counters = call.epilogue.arrivals + matrix * ceil_div(call.rows, kCountedRows);
    const int last = lane() == 0 && ptx::arrives_last(counters[top / kCountedRows], kAcross);
    __syncwarp();  // which, unlike a shuffle, orders the other lanes' loads after the arrival
    return __shfl_sync(common::kAllLanes, last, 0);
  }
};

}  // namespace matmul
