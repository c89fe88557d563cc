// Moves a float32 state with any strides to and from a warp's accumulators. They hold 16 rows from
// `top` on, and the columns from `left` on, of a matrix of `rows` by `columns`.
#pragma once

#include "common/fragment.cuh"
#include "recurrent/decay.cuh"

namespace recurrent {

// Calls visit(whether it is inside the matrix, element, register) for each of the lane's elements.
template <int kBlocks, class Element, class Visit>
DEVICE void each_element(ptx::Accumulator (&state)[kBlocks], View<Element, 2> matrix, int top,
                         int left, int rows, int columns, Visit visit) {
#pragma unroll
  for (int e = 0; e < 4; e += 2) {
    const int row = top + common::fragment_row(e), first = left + common::fragment_column(0);
    const int inside = row < rows ? columns - first : 0;
    Element* element = &matrix[row][first];
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      visit(i / 2 * 8 + i % 2 < inside, *element, state[i / 4].value[e + i / 2 % 2 * 4 + i % 2]);
      ptx::walk(element, (i % 2 ? 7 : 1) * matrix.stride[1]);
    }
  }
}

// What lies outside the matrix is zero.
template <int kBlocks>
DEVICE void load_state(ptx::Accumulator (&state)[kBlocks], View<const float, 2> matrix, int top,
                       int left, int rows, int columns) {
  each_element(state, matrix, top, left, rows, columns,
               [](bool inside, const float& element, float& x) {
                 x = __uint_as_float(ptx::load_bits_if(inside, element));
               });
}

template <int kBlocks>
DEVICE void store_state(ptx::Accumulator (&state)[kBlocks], View<float, 2> matrix, int top,
                        int left, int rows, int columns) {
  each_element(state, matrix, top, left, rows, columns,
               [](bool inside, float& element, float x) { ptx::store_if(inside, element, x); });
}

}  // namespace recurrent
