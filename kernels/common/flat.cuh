// An array of any rank and strides, addressed by an element's row-major index.
#pragma once

#include "common/element.cuh"

namespace common {

// The host merges axes where it can. kDense promises a single dense axis, aligned to 16 bytes.
template <class Element, bool kDense>
struct Flat {
  static constexpr int kMaxRank = 8;
  const Element* data;
  i64 count;
  i64 rank;
  i64 size[kMaxRank], stride[kMaxRank];  // innermost first; strides in bytes

  DEVICE Element operator[](i64 index) const {
    if constexpr (kDense) return data[index];
    i64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < kMaxRank; ++axis) {
      if (axis + 1 == rank)
        return *(const Element*)((const char*)data + offset + index * stride[axis]);
      offset += index % size[axis] * stride[axis];
      index /= size[axis];
    }
    return {};
  }

  // Elements `first` to `first + 3`, zero past the end; `first` is a multiple of four.
  DEVICE Vector<Element, 4> quad(i64 first) const {
    if (kDense && first + 4 <= count) return *(const Vector<Element, 4>*)(data + first);
    Vector<Element, 4> quad = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < count) quad.at[i] = (*this)[first + i];
    }
    return quad;
  }
};

// Stores a quad into a dense, aligned array of `count` elements, dropping what lies past the end.
template <class Element>
DEVICE void store_flat(Element* data, i64 first, i64 count, const Vector<Element, 4>& quad) {
  if (first + 4 <= count) {
    *(Vector<Element, 4>*)(data + first) = quad;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < count) data[first + i] = quad.at[i];
    }
  }
}

// A block of an element-wise kernel covers 4,096 elements: four quads for each of 256 threads.
constexpr int kBlockThreads = 256;
constexpr int kThreadQuads = 4;
constexpr int kBlockElements = 4 * kThreadQuads * kBlockThreads;

// Calls visit(first, quad) for each of the thread's quads in `block`, including those past the
// array's end. All are loaded before the first call, so that their latencies overlap.
template <class Element, bool kDense, class Visit>
DEVICE void visit_block(const Flat<Element, kDense>& flat, i64 block, Visit visit) {
  const i64 first = block * kBlockElements + 4 * threadIdx.x;
  Vector<Element, 4> quads[kThreadQuads];
  if (kDense && (block + 1) * kBlockElements <= flat.count) {
#pragma unroll
    for (int i = 0; i < kThreadQuads; ++i) {
      quads[i] = ((const Vector<Element, 4>*)(flat.data + first))[i * kBlockThreads];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kThreadQuads; ++i) quads[i] = flat.quad(first + 4 * i * kBlockThreads);
  }
#pragma unroll
  for (int i = 0; i < kThreadQuads; ++i) visit(first + 4 * i * kBlockThreads, quads[i]);
}

}  // namespace common
