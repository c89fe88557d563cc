// The parameters that all matrix-product kernels take, and the mapping from a tile's index to its
// part of the work.
//
//     c[outer][inner] = epilogue(sum over addends s of a[outer][inner][s] * b[outer][inner][s]^T)
//
// A GEMM's M, N and K are called rows, columns and terms here. Strides may be zero, so the formula
// covers batches, shared weights and sums over heads alike. A long sum can be cut into `splits`
// parts (split-K), each with a c of its own, which add_splits.cuh adds up.
//
// A Config names the types Left, Right, Output and Epilogue, and the tile size, kRows by kColumns.
// Tensor cores take two operands of the same 16-bit type, or of int8. In any other pair, each float
// is split into kLimbs bfloat16 limbs.
//
// `epilogue.start(inner)` returns the store function, store(row of c, first column, row length,
// sums), which finishes and stores a quad: the sums of four neighbouring columns. An epilogue may
// also bring a scale for each row of c (kScalesRows), or for each term of a (kScalesTerms).
// fused.cuh and rows.cuh have two more kinds of epilogue, for the tiled_* kernels.
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"
#include "matmul/fused.cuh"
#include "ptx/math.cuh"

namespace matmul {

using common::ceil_div;
using common::lane;
using common::View;

template <class Config>
struct Call {
  View<const typename Config::Left, 5> a;  // [outer, inner, addend, row, term]
  View<const typename Config::Right, 5> b;
  View<typename Config::Output, 5> c;  // [split, outer, inner, row, column]
  int outers, inners, addends, rows, columns, terms, splits;
  int tiles;
  typename Config::Epilogue epilogue;
};

// Whether a store function needs the old value of c. If so, it has a method `read` that loads the
// old quad, and accepts that quad as a last argument.
template <class Store>
constexpr bool kReadsC = false;

// Whether an epilogue has `row_scales` [outer, row]. Each sum is then rounded to float32 and
// multiplied by that of its row, before the store function gets it.
template <class Epilogue>
constexpr bool kScalesRows = false;

// Whether an epilogue has `term_scales` [addend, term]. The main loop then multiplies the floats of
// a by them, in float32, before it splits them into limbs.
template <class Epilogue>
constexpr bool kScalesTerms = false;

template <class Store>
struct RowScaled {
  Store store;
  View<const float, 1> scales;
  int rows;
};

// The store function for `rows` rows from `first_row` on.
template <class Epilogue>
DEVICE auto start_rows(const Epilogue& epilogue, int outer, int inner, int first_row, int rows) {
  if constexpr (kScalesRows<Epilogue>) {
    const auto scales = epilogue.row_scales[outer];
    return RowScaled<decltype(epilogue.start(inner))>{
        epilogue.start(inner), {&scales[first_row], {scales.stride[0]}}, rows};
  } else {
    return epilogue.start(inner);
  }
}

template <class Store>
DEVICE float row_scale(const Store&, int) {
  return 1.f;
}

template <class Store>
DEVICE float row_scale(const RowScaled<Store>& scaled, int r) {
  return scaled.scales[min(r, scaled.rows - 1)];
}

// Calls the store function. `scale` is the row's `row_scale`.
template <class Store, class Row, class Sums>
DEVICE void finish(const Store& store, Row row, int first, int size, const Sums& sums, float) {
  store(row, first, size, sums);
}

template <class Store, class Row, class Sums>
DEVICE void finish(const RowScaled<Store>& scaled, Row row, int first, int size, const Sums& sums,
                   float scale) {
  common::Quad x;
#pragma unroll
  for (int i = 0; i < 4; ++i) x.at[i] = ptx::multiply(float(sums.at[i]), scale);
  scaled.store(row, first, size, x);
}

// Stores quads of sums at a row and column of a tile, and ignores those outside c.
template <class Output, class Store>
struct Writer {
  View<Output, 2> c;
  Store store;
  int rows, first_column, columns;
  bool vectorized;  // the tile lies inside c, and its rows are dense and aligned

  DEVICE common::VectorizedRow<Output> vectorized_row(int r) const {
    return {c[r].data + first_column};
  }

  template <bool kVectorized = false, class Sums>
  DEVICE void write(int r, int n, const Sums& sums) const {
    if constexpr (kVectorized) {
      finish(store, vectorized_row(r), n, 0, sums, row_scale(store, r));
    } else if (r < rows && first_column + n < columns) {
      finish(store, c[r], first_column + n, columns, sums, row_scale(store, r));
    }
  }

  // Writes rows r, r + 4, r + 8 and r + 12 of a vectorized tile. All old values are read first,
  // because a load cannot be moved ahead of a store that might alias it. For the same reason the
  // caller loads the rows' scales.
  template <class Sums>
  DEVICE void write_four(int r, int n, const Sums (&sums)[4], const common::Quad& scales) const {
    const auto row = [&](int i) { return vectorized_row(r + 4 * i); };
    if constexpr (kReadsC<Store>) {
      common::Quad old[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) old[i] = store.read(row(i), n, 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) store(row(i), n, 0, sums[i], old[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) finish(store, row(i), n, 0, sums[i], scales.at[i]);
    }
  }
};

// Whether an epilogue wants only the tiles that reach the lower triangle of c.
template <class Epilogue>
constexpr bool kLowerOnly = false;

// One tile of one split. Its sum is taken in steps of kTerms.
template <class Config, int kTerms>
struct Tile {
  // Tiles are numbered column by column within bands this many tiles high, so that those which run
  // at the same time share operands in L2.
  static constexpr u32 kRasterRows = 16;

  const Call<Config>& call;
  int outer, inner, split, row, column;
  int first_step, steps;

  DEVICE Tile(const Call<Config>& call, u32 index) : call(call) {
    const u32 matrix = kLowerOnly<typename Config::Epilogue> ? locate_lower(index) : locate(index);
    outer = matrix % call.outers;
    inner = matrix / call.outers % call.inners;
    split = matrix / call.outers / call.inners;
    const int all_steps = call.addends * addend_steps(), each = ceil_div(all_steps, call.splits);
    first_step = split * each;
    steps = max(0, min(each, all_steps - first_step));
  }

  DEVICE int addend(int step) const { return u32(first_step + step) / addend_steps(); }
  DEVICE int term(int step) const { return u32(first_step + step) % addend_steps() * kTerms; }

  // The operands of a step. Each starts at the tile's first row and has all of the addend's terms.
  DEVICE auto a(int step) const { return call.a[outer][inner][addend(step)].from(row); }
  DEVICE auto b(int step) const { return call.b[outer][inner][addend(step)].from(column); }

  // This reads the epilogue's scales from device memory, so call it after the PDL wait.
  DEVICE auto start_epilogue() const {
    return start_rows(call.epilogue, outer, inner, row, call.rows - row);
  }

  // The same holds for this.
  DEVICE auto writer() const {
    if constexpr (kFused<typename Config::Epilogue>) {
      return FusedWriter<typename Config::Output, typename Config::Epilogue>(*this);
    } else {
      return writer(start_epilogue());
    }
  }

  template <class Store>
  DEVICE auto writer(const Store& store) const {
    return writer(store, call.c[split]);
  }

  // Returns a writer to `target`, which has the shape of one split of c.
  template <class Store, class Output>
  DEVICE auto writer(const Store& store, View<Output, 4> target) const {
    const auto c = target[outer][inner].from(row);
    const int rows = call.rows - row, columns = call.columns - column;
    const bool vectorized = rows >= Config::kRows && columns >= Config::kColumns &&
                            c[0].allows_quads() && c[1].allows_quads();
    return Writer<Output, Store>{c, store, rows, column, call.columns, vectorized};
  }

 private:
  // Sets `row` and `column`, and returns the matrix's index among all (split, inner, outer).
  DEVICE u32 locate(u32 index) {
    const u32 down = ceil_div(call.rows, Config::kRows);
    const u32 across = ceil_div(call.columns, Config::kColumns);
    const u32 within = index % (down * across);
    const u32 top = within / (kRasterRows * across) * kRasterRows,
              in_raster = within - top * across;
    const u32 height = min(down - top, +kRasterRows);
    row = (top + in_raster % height) * Config::kRows;
    column = in_raster / height * Config::kColumns;
    return index / (down * across);
  }

  // Like `locate`, but counts only the tiles that reach the lower triangle.
  DEVICE u32 locate_lower(u32 index) {
    const u32 each = u32(call.tiles) / (call.splits * call.outers * call.inners);
    row = 0;
    column = index % each * Config::kColumns;
    for (; column > row; row += Config::kRows) {
      column -= (row / Config::kColumns + 1) * Config::kColumns;
    }
    return index / each;
  }

  DEVICE u32 addend_steps() const { return ceil_div(call.terms, kTerms); }
};

}  // namespace matmul
