// What every matrix-product kernel is given, and how its tiles are shared out.
//
//     c[outer][inner] = epilogue(sum over segments of a[outer][inner][s] * b[outer][inner][s]^T)
//
// Strides may be zero, so this covers batches, shared weights and sums over heads alike. A long sum
// can be cut into `splits` parts, each with a c of its own.
//
// A Config names the types Left, Right, Output and Epilogue, and the tile, kRows by kColumns.
// Floats that meet int8 on tensor cores are split into kPlanes bfloat16 numbers; else that is 1.
// `epilogue.start()` gives a function that stores a quad of sums: (row of c, first, size, sums).
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"

namespace matmul {

using common::ceil_div;
using common::lane;
using common::View;

// Packed by dragonrt/ops/matmul/product.py.
template <class Config>
struct Call {
  View<const typename Config::Left, 5> a;  // [outer, inner, segment, row, term]
  View<const typename Config::Right, 5> b;
  View<typename Config::Output, 5> c;  // [split, outer, inner, row, column]
  int outers, inners, segments, rows, columns, terms, splits;
  int tiles;
  typename Config::Epilogue epilogue;
};

// One tile of one split. Its sum is taken in steps of kTerms.
template <class Config, int kTerms>
struct Tile {
  // Tiles that run at the same time cover a patch this many tiles high, and share operands in L2.
  static constexpr u32 kPatchRows = 16;

  const Call<Config>& call;
  int outer, inner, split, row, column;
  int first_step, steps;

  DEVICE Tile(const Call<Config>& call, u32 index) : call(call) {
    const u32 down = ceil_div(call.rows, Config::kRows);
    const u32 across = ceil_div(call.columns, Config::kColumns);
    const u32 within = index % (down * across), matrix = index / (down * across);
    const u32 top = within / (kPatchRows * across) * kPatchRows, in_patch = within - top * across;
    const u32 height = min(down - top, +kPatchRows);
    row = (top + in_patch % height) * Config::kRows;
    column = in_patch / height * Config::kColumns;
    outer = matrix % call.outers;
    inner = matrix / call.outers % call.inners;
    split = matrix / call.outers / call.inners;
    const int all_steps = call.segments * segment_steps(), each = ceil_div(all_steps, call.splits);
    first_step = split * each;
    steps = max(0, min(each, all_steps - first_step));
  }

  DEVICE int segment(int step) const { return u32(first_step + step) / segment_steps(); }
  DEVICE int term(int step) const { return u32(first_step + step) % segment_steps() * kTerms; }

  // From the tile's first row on, with all of the segment's terms.
  DEVICE auto a(int step) const { return call.a[outer][inner][segment(step)].from(row); }
  DEVICE auto b(int step) const { return call.b[outer][inner][segment(step)].from(column); }

  // A function (row, column, quad of sums), counted within the tile, that ignores what is outside
  // c.
  DEVICE auto writer() const {
    const auto c = call.c[split][outer][inner].from(row);
    const auto store = call.epilogue.start();
    const int rows = call.rows - row, first = column, columns = call.columns;
    return [=](int r, int n, const auto& sums) {
      if (r < rows && first + n < columns) store(c[r], first + n, columns, sums);
    };
  }

 private:
  DEVICE u32 segment_steps() const { return ceil_div(call.terms, kTerms); }
};

}  // namespace matmul
