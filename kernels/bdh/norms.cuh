// The layer's norms and their gradients, as work on the rows of its products (matmul/rows.cuh).
//
// A norm's `read(index)` loads a row of each of its kReads inputs, and returns the function that
// computes and writes the results. So a warp can have the loads of several rows under way, and a
// result may replace an input. Each array is [batch, head, token, column], and all but the caller's
// x, `out` and `grad_out` have dense rows. All arithmetic is float32.
#pragma once

#include "bdh/layer_norm.cuh"
#include "common/view.cuh"
#include "ptx/schedule.cuh"

namespace bdh {

using common::View;

// Rows are numbered through all of the batch, for each head.
struct Extent {
  int heads, rows, tokens;
};

// Picks the same row of every array.
template <int kWidth>
struct RowIndex {
  u32 batch, head, token;

  template <class Element>
  DEVICE View<Element, 1> strided(const View<Element, 4>& array) const {
    return array[batch][head][token];
  }

  template <class Element>
  DEVICE View<Element, 1> dense(const View<Element, 4>& array) const {
    return {strided(array).data, {sizeof(Element)}};
  }

  template <class Element>
  DEVICE static auto load(View<Element, 1> row) {
    return held<kWidth>(widened(row));
  }

  template <class Element, class Row>
  DEVICE static void store(View<Element, 1> row, Row values) {
    if constexpr (kWidth <= kMostHeld) {
      each_column<kWidth>([&](int i) { row[i] = common::narrow<Element>(values(i)); });
    } else {
      // The inputs are read again, a part at a time, since no load is issued ahead of a store.
#pragma unroll 1
      for (int first = 0; first < kWidth; first += 256) {
        const auto part = held<256>([&](int i) { return values(min(first + i, kWidth - 1)); });
        each_column<256>([&](int i) { row.store_if(first + i < kWidth, first + i, part(i)); });
      }
    }
  }
};

// LN(a)
template <int kColumns, class Operand>
struct ContextNorm {
  static constexpr int kWidth = kColumns, kReads = 1;
  Extent extent;
  View<const Operand, 4> context;
  View<Operand, 4> normalized;

  DEVICE auto read(RowIndex<kWidth> at) const {
    return [this, at, a = at.load(at.dense(context))] {
      at.store(at.dense(normalized), layer_norm<kWidth>(a));
    };
  }
};

// Turns the gradient of LN(a) into that of a.
template <int kColumns, class Operand>
struct ContextNormBackward {
  static constexpr int kWidth = kColumns, kReads = 2;
  Extent extent;
  View<const Operand, 4> context;
  View<Operand, 4> grad;

  DEVICE auto read(RowIndex<kWidth> at) const {
    return [this, at, a = at.load(at.dense(context)), dy = at.load(at.dense(grad))] {
      at.store(at.dense(grad), layer_norm<kWidth>(a).backward(dy));
    };
  }
};

// out = LN(x + LN(z))
template <int kColumns, class Element>
struct OutputNorm {
  static constexpr int kWidth = kColumns, kReads = 2;
  Extent extent;
  View<const float, 4> update;
  View<const Element, 4> x;
  View<Element, 4> out;

  DEVICE auto read(RowIndex<kWidth> at) const {
    return [this, at, z = at.load(at.dense(update)), residual = at.load(at.strided(x))] {
      at.store(at.strided(out), residual_norm<kWidth>(residual, layer_norm<kWidth>(z)));
    };
  }
};

// From the gradient of `out` to those of z and of the residual x.
template <int kColumns, class Element, class Operand>
struct OutputNormBackward {
  static constexpr int kWidth = kColumns, kReads = 3;
  Extent extent;
  View<const float, 4> update;
  View<const Element, 4> x, grad_out;
  View<Operand, 4> grad_update;
  View<float, 4> grad_x;

  DEVICE auto read(RowIndex<kWidth> at) const {
    return [this, at, z = at.load(at.dense(update)), residual = at.load(at.strided(x)),
            dy = at.load(at.strided(grad_out))] {
      const auto normalized = layer_norm<kWidth>(z);
      const auto grad_sum = held<kWidth>(residual_norm<kWidth>(residual, normalized).backward(dy));
      at.store(at.dense(grad_update), normalized.backward(grad_sum));
      at.store(at.dense(grad_x), grad_sum);
    };
  }
};

// The rows that a warp takes at once, so that their latencies overlap: as many as the registers
// hold.
template <class Norm>
constexpr int rows_that_fit(int registers) {
  const int fit = registers / (Norm::kReads * common::ceil_div(Norm::kWidth, 32));
  return fit >= 8 ? 8 : fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// Takes kRows of a head's rows from `first` on. Those from `end` on repeat the last, which is right
// even in place, since all are read before any is written.
template <int kRows, class Norm>
DEVICE void apply_norm(const Norm& norm, u32 head, int first, int end) {
  const u32 row = min(first, end - 1), tokens = norm.extent.tokens;
  const auto write = norm.read({row / tokens, head, row % tokens});
  if constexpr (kRows > 1) {
    static_assert(Norm::kWidth <= kMostHeld);
    apply_norm<kRows - 1>(norm, head, first + 1, end);
  } else {
    ptx::stop_reordering();  // or some loads are issued only after others have been waited for
  }
  write();
}

// All warps of a grid call this, and take groups of rows in turn.
template <int kRegisters, class Norm>
DEVICE void apply_norm_in_turns(const Norm& norm, i64 warp, i64 warps) {
  constexpr int kRows = rows_that_fit<Norm>(kRegisters);
  const u32 groups = common::ceil_div(norm.extent.rows, kRows);
#pragma unroll 1
  for (i64 i = warp; i < groups * norm.extent.heads; i += warps)
    apply_norm<kRows>(norm, u32(i) / groups, u32(i) % groups * kRows, norm.extent.rows);
}

}  // namespace bdh
