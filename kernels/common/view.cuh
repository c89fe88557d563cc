// An array in device memory with any strides.
#pragma once

#include "common/element.cuh"
#include "ptx/global.cuh"

namespace common {

template <class Element, int kRank>
struct View {
  Element* data;
  i64 stride[kRank];  // in bytes

  // Fixes the first index.
  DEVICE View<Element, kRank - 1> operator[](i64 index) const {
    View<Element, kRank - 1> rest{(Element*)((char*)data + index * stride[0]), {}};
#pragma unroll
    for (int axis = 1; axis < kRank; ++axis) rest.stride[axis - 1] = stride[axis];
    return rest;
  }

  // Fixes the second index: one head of a [token, head, ...] array.
  DEVICE View<Element, kRank - 1> head(i64 index) const {
    View swapped = *this;
    swapped.stride[0] = stride[1];
    swapped.stride[1] = stride[0];
    return swapped[index];
  }

  // Drops the first `count` entries of the first axis.
  DEVICE View from(i64 count) const {
    View later = *this;
    later.data = (*this)[count].data;
    return later;
  }
};

template <class Element>
struct View<Element, 1> {
  Element* data;
  i64 stride[1];

  DEVICE Element& operator[](i64 index) const {
    return *(Element*)((char*)data + index * stride[0]);
  }

  // Returns an element as a float, or zero from `size` on; `size` is at least 1. The index is
  // clamped instead of tested, because behind a branch each load would recompute its address.
  DEVICE float load_padded(int index, int size) const {
    const float x = widen((*this)[min(index, size - 1)]);
    return index < size ? x : 0.f;
  }

  // The same for a size known at compile time. The caller's indices stay below kReach, so the clamp
  // is needed only if kReach exceeds the size.
  template <int kSize, int kReach>
  DEVICE float load_padded(int index) const {
    return kReach <= kSize ? widen((*this)[index]) : load_padded(index, kSize);
  }

  DEVICE void store_if(bool condition, int index, float x) const {
    ptx::store_if(condition, (*this)[index], narrow<Element>(x));
  }

  // Whether four elements from `first` on can move in one vector access.
  DEVICE bool allows_quads(int first = 0) const {
    return stride[0] == sizeof(Element) && u64(data + first) % (4 * sizeof(Element)) == 0;
  }
};

// A quad is four consecutive elements of a row.
using Quad = Vector<float, 4>;

DEVICE void add_scaled(Quad& sum, float factor, const Quad& x) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.at[i] = fmaf(factor, x.at[i], sum.at[i]);
}

template <class Element>
DEVICE Quad widen_quad(Vector<Element, 4> x) {
  return {widen(x.at[0]), widen(x.at[1]), widen(x.at[2]), widen(x.at[3])};
}

// Loads elements `first` to `first + 3` of a row as floats, with zeros from `size` on.
template <class Element>
DEVICE Quad load_quad(View<Element, 1> row, int first, int size) {
  Quad wide;
  if (first + 4 <= size && row.allows_quads(first)) {
    wide = widen_quad(*reinterpret_cast<const Vector<Element, 4>*>(row.data + first));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) wide.at[i] = row.load_padded(first + i, size);
  }
  return wide;
}

template <class Element>
DEVICE void store_quad(View<Element, 1> row, int first, int size, const Vector<Element, 4>& quad) {
  if (first + 4 <= size && row.allows_quads(first)) {
    *reinterpret_cast<Vector<Element, 4>*>(row.data + first) = quad;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < size) row[first + i] = quad.at[i];
    }
  }
}

// A row known to be dense, aligned and long enough, so that its quads need no checks.
template <class Element>
struct VectorizedRow {
  Element* data;
};

// Selects the unchecked overloads of load_quad and store_quad if kVectorized is set.
template <bool kVectorized, class Element>
DEVICE auto quads_of(View<Element, 1> row) {
  if constexpr (kVectorized) {
    return VectorizedRow<Element>{row.data};
  } else {
    return row;
  }
}

template <class Element>
DEVICE Quad load_quad(VectorizedRow<Element> row, int first, int) {
  return widen_quad(*reinterpret_cast<const Vector<Element, 4>*>(row.data + first));
}

template <class Element>
DEVICE void store_quad(VectorizedRow<Element> row, int first, int, const Vector<Element, 4>& quad) {
  if constexpr (sizeof(quad) == 16) {
    ptx::store_past_l1(row.data + first, reinterpret_cast<const u32*>(&quad));
  } else {
    *reinterpret_cast<Vector<Element, 4>*>(row.data + first) = quad;
  }
}

// For decltype only.
template <class Element>
Element element_of(Element*);

template <class Row>
DEVICE void store_rounded(Row row, int first, int size, const Quad& wide) {
  using Element = decltype(element_of(row.data));
  Vector<Element, 4> rounded;
#pragma unroll
  for (int i = 0; i < 4; ++i) rounded.at[i] = narrow<Element>(wide.at[i]);
  store_quad(row, first, size, rounded);
}

}  // namespace common
