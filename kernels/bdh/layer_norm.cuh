// A LayerNorm without weights over a row that one warp takes, and its gradient.
//
// A row is a function from a column to its float32 value, and is evaluated once for each sum.
// `held` keeps a row's values in registers, so that each is loaded only once.
#pragma once

#include "common/view.cuh"
#include "common/warp.cuh"

namespace bdh {

constexpr float kEpsilon = 1e-5f;
constexpr int kMostHeld = 1024;  // columns of a row that a warp keeps in registers

// A row in memory, as such a function.
template <class Element>
DEVICE auto widened(common::View<Element, 1> row) {
  return [=](int i) { return common::widen(row[i]); };
}

// A row of up to kUnrolled columns is visited at once, and a longer one 256 columns at a time.
template <int kWidth, int kUnrolled = kMostHeld, class Visit>
DEVICE void each_column(Visit visit) {
#pragma unroll(kWidth <= kUnrolled ? kUnrolled / 32 : 8)
  for (int first = 0; first < kWidth; first += 32) {
    if (kWidth % 32 == 0 || first + common::lane() < kWidth) visit(first + common::lane());
  }
}

// The same row, evaluated once and now, unless it is too long for that.
template <int kWidth, class Row>
DEVICE auto held(Row row) {
  if constexpr (kWidth > kMostHeld) {
    return row;
  } else {
    float values[common::ceil_div(kWidth, 32)] = {};
    each_column<kWidth>([&](u32 i) { values[i / 32] = row(i); });
    return [=](u32 i) { return values[i / 32]; };
  }
}

template <int kWidth, int kUnrolled, class Row>
DEVICE float mean_of(Row row) {
  float sum = 0.f;
  each_column<kWidth, kUnrolled>([&](int i) { sum += row(i); });
  return common::sum_lanes(sum) / kWidth;
}

// The normalised row.
template <int kWidth, int kUnrolled, class Row>
struct LayerNorm {
  const Row row;
  const float mean = mean_of<kWidth, kUnrolled>(row);
  const float variance =
      mean_of<kWidth, kUnrolled>([&](int i) { return (row(i) - mean) * (row(i) - mean); });
  const float scale = rsqrtf(variance + kEpsilon);

  DEVICE float operator()(int i) const { return (row(i) - mean) * scale; }

  // The gradient of `row`, from that of the normalised row.
  template <class Gradient>
  DEVICE auto backward(Gradient grad) const {
    const float shift = mean_of<kWidth, kUnrolled>(grad);
    const float slope = mean_of<kWidth, kUnrolled>([&](int i) { return grad(i) * (*this)(i); });
    return [=, y = *this](int i) { return y.scale * (grad(i) - shift - slope * y(i)); };
  }
};

template <int kWidth, int kUnrolled = kMostHeld, class Row>
DEVICE LayerNorm<kWidth, kUnrolled, Row> layer_norm(Row row) {
  return {row};
}

// The layer's last step, LN(x + normalised).
template <int kWidth, int kUnrolled = kMostHeld, class Row, class Normalized>
DEVICE auto residual_norm(Row x, Normalized normalized) {
  return layer_norm<kWidth, kUnrolled>([=](int i) { return x(i) + normalized(i); });
}

// Calls write(r, column, value) for kRows rows, row(r), each padded with zeros to kPadded columns.
// All are evaluated first, since a write would keep the later rows' loads from being issued early.
template <int kWidth, int kPadded, int kRows, class MakeRow, class Write>
DEVICE void write_rows(MakeRow row, Write write) {
  float values[kRows][common::ceil_div(kPadded, 32)] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    each_column<kWidth>([&, y = row(r)](u32 i) { values[r][i / 32] = y(i); });
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    each_column<kPadded>([&](u32 i) { write(r, i, values[r][i / 32]); });
}

}  // namespace bdh
