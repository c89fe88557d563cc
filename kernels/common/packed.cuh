// A few consecutive elements, packed into 32-bit registers as they lie in memory.
#pragma once

#include "common/view.cuh"

namespace common {

template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount < 16 ? sizeof(Element) * kCount : 16) Packed {
  static constexpr int kPerWord = 4 / sizeof(Element), kBits = 8 * sizeof(Element);
  u32 word[kCount / kPerWord];

  DEVICE float operator[](int i) const {
    if constexpr (kSame<Element, float>) {
      return __uint_as_float(word[i]);
    } else if constexpr (kSame<Element, i8>) {
      return i8(word[i / 4] >> i % 4 * 8);
    } else {
      return widen_from_pair<Element>(word[i / 2], i % 2);
    }
  }

  // Loads a row's elements from `first` on, with zeros from `size` on. kVectorized promises that
  // the row is dense and aligned and that `size` is a multiple of kCount, so one load suffices.
  template <bool kVectorized>
  DEVICE static Packed load(View<const Element, 1> row, int first, int size) {
    Packed packed = {};
    if constexpr (kVectorized) {
      if (first < size) packed = *reinterpret_cast<const Packed*>(row.data + first);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const u32 bits = bits_of(row[min(first + i, size - 1)]);
        packed.word[i / kPerWord] |= (first + i < size ? bits : 0) << i % kPerWord * kBits;
      }
    }
    return packed;
  }

  // Rounds and packs value(0) to value(kCount - 1).
  template <class Function>
  DEVICE static Packed of(Function value) {
    Packed packed;
#pragma unroll
    for (int w = 0; w < kCount / kPerWord; ++w) {
      if constexpr (kPerWord == 1) {
        packed.word[w] = bits_of(value(w));
      } else {
        packed.word[w] = narrow_pair<Element>(value(2 * w), value(2 * w + 1));
      }
    }
    return packed;
  }

 private:
  DEVICE static u32 bits_of(Element x) {
    if constexpr (kSame<Element, float>) {
      return __float_as_uint(x);
    } else if constexpr (kSame<Element, i8>) {
      return x & 0xff;
    } else {
      return x.bits;
    }
  }
};

}  // namespace common
