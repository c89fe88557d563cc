// A row of kSize channels, shared by kLanes neighbouring lanes. They take its quads in turn.
#pragma once

#include "common/packed.cuh"
#include "common/warp.cuh"
#include "ptx/prefetch.cuh"

namespace gdn {

using common::View;

template <class Share, class Element>
class Cursor;

// One lane's channels. kVectorized promises that every array's rows are dense, aligned quads.
template <int kSize, int kLanes, bool kVectorized>
struct RowShare {
  static constexpr int kQuads = common::ceil_div(kSize, 4 * kLanes), kCount = 4 * kQuads;
  using Floats = float[kCount];

  // The lane's elements in their stored type. Widening them would stall until the loads return.
  template <class Element>
  struct Stored {
    common::Packed<Element, 4> quads[kQuads];
    DEVICE float operator[](int i) const { return quads[i / 4][i % 4]; }
  };

  int first, end;

  // For the row that starts at channel `begin`. Only channels before `limit` exist.
  DEVICE explicit RowShare(int begin = 0, int limit = kSize)
      : first(begin + 4 * (threadIdx.x % kLanes)), end(min(begin + kSize, limit)) {}

  DEVICE int channel(int i) const { return first + i / 4 * 4 * kLanes + i % 4; }
  DEVICE bool exists(int i) const { return channel(i) < end; }

  // For a weight's index. A missing channel reads the last one, and its result is dropped.
  DEVICE int clamped(int i) const { return min(channel(i), end - 1); }

  // Gives zeros for missing channels, and reads nothing unless `valid`.
  template <class Element>
  DEVICE Stored<Element> load(View<const Element, 1> row, bool valid = true) const {
    Stored<Element> x = {};
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      // With a size of zero the compiler predicates the load, where it would branch on `valid`.
      if (!kVectorized && !valid) continue;
      x.quads[j] = common::Packed<Element, 4>::template load<kVectorized>(row, channel(4 * j),
                                                                          valid ? end : 0);
    }
    return x;
  }

  template <class Element>
  DEVICE void store(View<Element, 1> row, const Floats& x, bool valid = true) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      if constexpr (kVectorized && sizeof(Element) == 2) {
        const auto quad = common::Packed<Element, 4>::of([&](int j) { return x[i + j]; });
        ptx::store_8_bytes_if(valid && exists(i), row.data + channel(i), quad.word);
      } else if (valid && exists(i)) {
        common::store_rounded(common::quads_of<kVectorized>(row), channel(i), end,
                              {x[i], x[i + 1], x[i + 2], x[i + 3]});
      }
    }
  }

  template <class Element>
  DEVICE Cursor<RowShare, Element> cursor(View<Element, 2> rows, int token) const {
    return {*this, rows, token};
  }

  // The dot product over a whole row, in each of its lanes.
  template <class X, class Y>
  DEVICE float dot(const X& x, const Y& y) const {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (kSize == kLanes * kCount || exists(i)) sum = fmaf(x[i], y[i], sum);
    }
    return common::sum_lanes<kLanes>(sum);
  }
};

// A lane's share of the rows of an array [token, channel] in turn, from `token` on. It points at
// the lane's own first channel, so that a token costs one addition.
template <class Share, class Element>
class Cursor {
  Share share;
  View<Element, 1> row;
  i64 stride;

 public:
  DEVICE Cursor(const Share& whole, View<Element, 2> rows, int token)
      : share(whole), row{&rows[token - 1][whole.first], {rows.stride[1]}}, stride(rows.stride[0]) {
    share.end -= share.first;
    share.first = 0;
  }

  DEVICE auto load(bool valid = true) { return share.load(next(), valid); }

  // Of the row so many after the last one taken.
  DEVICE void prefetch(int ahead, bool valid) const {
    const Element* later = (const Element*)((const char*)row.data + ahead * stride);
#pragma unroll
    for (int i = 0; i < Share::kCount; i += 4)
      ptx::prefetch_sector_if(valid && share.exists(i), later + share.channel(i));
  }

  DEVICE void store(const typename Share::Floats& x, bool valid = true) {
    share.store(next(), x, valid);
  }

 private:
  DEVICE View<Element, 1> next() {
    ptx::walk(row.data, stride);
    return row;
  }
};

}  // namespace gdn
