// Epilogues that know where their sums lie, and that may read and write a second array like c.
//
// Such an epilogue derives from Fused, and `start(outer, inner)` returns an object with:
//
//     row(r)                what it needs to know of row r of that matrix
//     column(n)             the same for the quad of columns from n on
//     (row, column, quads)  turns the sums and the old values in `quads` into the new values
//
// The rows of c are dense and aligned, and are padded to whole quads. The product has one split.
#pragma once

#include "common/packed.cuh"

namespace matmul {

// The arrays that an epilogue reads or writes. The twin has the type and the strides of c, and is
// the epilogue's field `twin`. It may be c itself.
enum Arrays { kNeither = 0, kC = 1, kTwin = 2, kBoth = 3 };

template <Arrays kRead, Arrays kWritten>
struct Fused {
  static constexpr Arrays kReads = kRead, kWrites = kWritten;
};

template <class Epilogue, class = const Arrays>
constexpr bool kFused = false;
template <class Epilogue>
inline constexpr bool kFused<Epilogue, decltype(Epilogue::kReads)> = true;

// The values at one place. Element is the type that they are stored as.
template <class Element>
struct Quads {
  common::Quad sums, c, twin;
};

// Reads and writes the quads at a row and column of a tile, and ignores those outside c.
template <class Element, class Epilogue>
class FusedWriter {
  using Stored = common::Packed<Element, 4>;
  using Function = decltype(Epilogue{}.start(0, 0));

  const Function function;
  const common::View<Element, 2> c;
  const int first_row, first_column, rows, columns;
  i64 to_twin = 0;

 public:
  struct Old {
    Stored c, twin;
  };

  template <class Tile>
  DEVICE explicit FusedWriter(const Tile& tile)
      : function(tile.call.epilogue.start(tile.outer, tile.inner)),
        c(tile.call.c[0][tile.outer][tile.inner].from(tile.row)),
        first_row(tile.row),
        first_column(tile.column),
        rows(tile.call.rows - tile.row),
        columns(tile.call.columns - tile.column) {
    if constexpr ((Epilogue::kReads | Epilogue::kWrites) & kTwin)
      to_twin = (char*)tile.call.epilogue.twin - (char*)tile.call.c.data;
  }

  DEVICE auto row(int r) const { return function.row(first_row + min(r, rows - 1)); }
  DEVICE auto column(int n) const { return function.column(first_column + (n < columns ? n : 0)); }

  DEVICE Old read(int r, int n) const {
    Old old = {};
    if ((Epilogue::kReads & kC) && inside(r, n)) old.c = at(r, n, 0);
    if ((Epilogue::kReads & kTwin) && inside(r, n)) old.twin = at(r, n, to_twin);
    return old;
  }

  template <class Row, class Column>
  DEVICE void write(int r, int n, const common::Quad& sums, const Old& old, const Row& row,
                    const Column& column) const {
    Quads<Element> x = {sums, widened(old.c), widened(old.twin)};
    function(row, column, x);
    const Stored new_c = rounded(x.c), new_twin = rounded(x.twin);
    if ((Epilogue::kWrites & kC) && inside(r, n)) at(r, n, 0) = new_c;
    if ((Epilogue::kWrites & kTwin) && inside(r, n)) at(r, n, to_twin) = new_twin;
  }

  DEVICE void write(int r, int n, const common::Quad& sums) const {
    write(r, n, sums, read(r, n), row(r), column(n));
  }

 private:
  DEVICE bool inside(int r, int n) const { return r < rows && n < columns; }
  DEVICE Stored& at(int r, int n, i64 offset) const {
    return *(Stored*)((Element*)((char*)c[r].data + offset) + first_column + n);
  }
  DEVICE static common::Quad widened(const Stored& x) { return {x[0], x[1], x[2], x[3]}; }
  DEVICE static Stored rounded(const common::Quad& x) {
    return Stored::of([&](int i) { return x.at[i]; });
  }
};

// For the functions that need to know nothing of their place.
struct Anywhere {
  DEVICE int row(int) const { return 0; }
  DEVICE int column(int) const { return 0; }
};

}  // namespace matmul
