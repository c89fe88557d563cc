// What every matrix-product kernel is given, and how its tiles are shared out.
//
//     c[outer][inner] = epilogue(sum over addends of a[outer][inner][s] * b[outer][inner][s]^T)
//
// Strides may be zero, so this covers batches, shared weights and sums over heads alike. A long sum
// can be cut into `splits` parts, each with a c of its own.
//
// A Config names the types Left, Right, Output and Epilogue, and the tile, kRows by kColumns.
// Tensor cores take one 16-bit type or int8; any other floats become kLimbs bfloat16 numbers each.
// `epilogue.start(inner)` gives a function that stores a quad of sums: (row of c, first, size,
// sums).
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"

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

// Whether a function that stores has `read`, for the old quad that it takes as a last argument.
template <class Store>
constexpr bool kReadsC = false;

// Stores quads of sums at a row and column of a tile, and ignores those outside c.
template <class Output, class Store>
struct Writer {
  View<Output, 2> c;
  Store store;
  int rows, first_column, columns;
  bool whole;  // the tile lies inside c, in dense and aligned rows

  template <bool kVectorized = false, class Sums>
  DEVICE void write(int r, int n, const Sums& sums) const {
    if constexpr (kVectorized) {
      store(common::VectorizedRow<Output>{c[r].data + first_column}, n, 0, sums);
    } else if (r < rows && first_column + n < columns) {
      store(c[r], first_column + n, columns, sums);
    }
  }

  // To every fourth row from r on, of a whole tile. A read after a store would have to wait its
  // turn.
  template <class Sums>
  DEVICE void write_four(int r, int n, const Sums (&sums)[4]) const {
    if constexpr (kReadsC<Store>) {
      const auto row = [&](int i) {
        return common::VectorizedRow<Output>{c[r + 4 * i].data + first_column};
      };
      common::Quad old[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) old[i] = store.read(row(i), n, 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) store(row(i), n, 0, sums[i], old[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) write<true>(r + 4 * i, n, sums[i]);
    }
  }
};

// Whether an epilogue wants only the tiles that reach the lower triangle of c.
template <class Epilogue>
constexpr bool kLowerOnly = false;

// One tile of one split. Its sum is taken in steps of kTerms.
template <class Config, int kTerms>
struct Tile {
  // Tiles that run at the same time cover a patch this many tiles high, and share operands in L2.
  static constexpr u32 kPatchRows = 16;

  const Call<Config>& call;
  int outer, inner, split, row, column;
  int first_step, steps;

  DEVICE Tile(const Call<Config>& call, u32 index) : call(call) {
    const u32 matrix = kLowerOnly<typename Config::Epilogue> ? place_lower(index) : place(index);
    outer = matrix % call.outers;
    inner = matrix / call.outers % call.inners;
    split = matrix / call.outers / call.inners;
    const int all_steps = call.addends * addend_steps(), each = ceil_div(all_steps, call.splits);
    first_step = split * each;
    steps = max(0, min(each, all_steps - first_step));
  }

  DEVICE int addend(int step) const { return u32(first_step + step) / addend_steps(); }
  DEVICE int term(int step) const { return u32(first_step + step) % addend_steps() * kTerms; }

  // From the tile's first row on, with all of the addend's terms.
  DEVICE auto a(int step) const { return call.a[outer][inner][addend(step)].from(row); }
  DEVICE auto b(int step) const { return call.b[outer][inner][addend(step)].from(column); }

  // Reads the epilogue's scales, so it comes after the wait for the previous kernel.
  DEVICE auto start_epilogue() const { return call.epilogue.start(inner); }

  template <class Store>
  DEVICE auto writer(const Store& store) const {
    return writer(store, call.c[split]);
  }

  // To another array with the shape of c.
  template <class Store, class Output>
  DEVICE auto writer(const Store& store, View<Output, 4> target) const {
    const auto c = target[outer][inner].from(row);
    const int rows = call.rows - row, columns = call.columns - column;
    const bool whole = rows >= Config::kRows && columns >= Config::kColumns &&
                       c[0].allows_quads() && c[1].allows_quads();
    return Writer<Output, Store>{c, store, rows, column, call.columns, whole};
  }

 private:
  // These two set the row and the column, and return the number of the matrix.
  DEVICE u32 place(u32 index) {
    const u32 down = ceil_div(call.rows, Config::kRows);
    const u32 across = ceil_div(call.columns, Config::kColumns);
    const u32 within = index % (down * across);
    const u32 top = within / (kPatchRows * across) * kPatchRows, in_patch = within - top * across;
    const u32 height = min(down - top, +kPatchRows);
    row = (top + in_patch % height) * Config::kRows;
    column = in_patch / height * Config::kColumns;
    return index / (down * across);
  }

  DEVICE u32 place_lower(u32 index) {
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
