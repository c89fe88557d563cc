// A small array whose float type is known only at run time, which saves a compilation for each.
#pragma once

#include "common/element.cuh"

namespace common {

// A vector has a stride of zero for `j`.
struct AnyFloats {
  enum Kind : i64 { kFloat, kHalf, kBFloat16 };
  char* data;
  i64 stride[2];
  Kind kind;

  DEVICE float load(int i, int j = 0) const {
    const char* place = data + i * stride[0] + j * stride[1];
    if (kind == kFloat) return *(const float*)place;
    const u16 bits = *(const u16*)place;
    return kind == kHalf ? widen(Half{bits}) : widen(BFloat16{bits});
  }

  DEVICE void store(int i, int j, float x) const {
    char* place = data + i * stride[0] + j * stride[1];
    if (kind == kFloat) {
      *(float*)place = x;
    } else {
      *(u16*)place = kind == kHalf ? narrow<Half>(x).bits : narrow<BFloat16>(x).bits;
    }
  }
};

}  // namespace common
