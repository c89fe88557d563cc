// Epilogues that know where their sums lie, and that may read and write a second array like c.
//
// Such an epilogue derives from Fused, and `start(outer, inner)` returns an object with:
//
//     row(r)                what it needs to know of row r of that matrix
//     column(n)             the same for the quad of columns from n on
//     (row, column, quads)  turns the sums and the old values in `quads` into the new values
//
// The rows of c are dense and aligned, and are padded to a multiple of eight elements. The product
// has one split.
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
  using Function = decltype(Epilogue{}.start(0, 0));

  const Function function;
  const common::View<Element, 2> c;
  const int first_row, first_column, rows, columns;
  i64 to_twin = 0;

 public:
  // At the place of so many neighbouring quads.
  template <int kQuads>
  struct Old {
    common::Packed<Element, 4 * kQuads> c, twin;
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

  template <int kQuads>
  DEVICE Old<kQuads> read(int r, int n) const {
    Old<kQuads> old = {};
    if ((Epilogue::kReads & kC) && inside(r, n)) old.c = at<kQuads>(r, n, 0);
    if ((Epilogue::kReads & kTwin) && inside(r, n)) old.twin = at<kQuads>(r, n, to_twin);
    return old;
  }

  template <int kQuads, class Row, class Column>
  DEVICE void write(int r, int n, const common::Quad (&sums)[kQuads], const Old<kQuads>& old,
                    const Row& row, const Column (&columns)[kQuads]) const {
    Quads<Element> x[kQuads];
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      x[q] = {sums[q], quad_of(old.c, q), quad_of(old.twin, q)};
      function(row, columns[q], x[q]);
    }
    using Stored = decltype(old.c);
    const Stored new_c = Stored::of([&](int i) { return x[i / 4].c.at[i % 4]; });
    const Stored new_twin = Stored::of([&](int i) { return x[i / 4].twin.at[i % 4]; });
    if ((Epilogue::kWrites & kC) && inside(r, n)) at<kQuads>(r, n, 0) = new_c;
    if ((Epilogue::kWrites & kTwin) && inside(r, n)) at<kQuads>(r, n, to_twin) = new_twin;
  }

  DEVICE void write(int r, int n, const common::Quad& sums, const Old<1>& old) const {
    const common::Quad all_sums[] = {sums};
    const decltype(column(n)) columns[] = {column(n)};
    write(r, n, all_sums, old, row(r), columns);
  }

  DEVICE void write(int r, int n, const common::Quad& sums) const {
    write(r, n, sums, read<1>(r, n));
  }

 private:
  DEVICE bool inside(int r, int n) const { return r < rows && n < columns; }

  template <int kQuads>
  DEVICE auto& at(int r, int n, i64 offset) const {
    Element* first = (Element*)((char*)c[r].data + offset) + first_column + n;
    return *(common::Packed<Element, 4 * kQuads>*)first;
  }

  template <class Stored>
  DEVICE static common::Quad quad_of(const Stored& x, int q) {
    return {x[4 * q], x[4 * q + 1], x[4 * q + 2], x[4 * q + 3]};
  }
};

// For the functions that need to know nothing of their place.
struct Anywhere {
  DEVICE int row(int) const { return 0; }
  DEVICE int column(int) const { return 0; }
};

}  // namespace matmul
