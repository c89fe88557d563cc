// A small array whose floating-point type is chosen at run time, so that a kernel need not be
// compiled once for each type.
#pragma once

#include "common/element.cuh"
#include "ptx/global.cuh"

namespace common {

// One or two axes, with strides in bytes. With one axis, the second stride is zero.
struct AnyFloats {
  enum Kind : i64 { kFloat, kHalf, kBFloat16 };
  char* data;
  i64 stride[2];
  Kind kind;

  DEVICE float load(int i, int j = 0) const {
    const char* address = data + i * stride[0] + j * stride[1];
    if (kind == kFloat) return *(const float*)address;
    const u16 bits = *(const u16*)address;
    return kind == kHalf ? widen(Half{bits}) : widen(BFloat16{bits});
  }

  // An element whose load may still be in flight, whereas `load` waits for it.
  struct Fetched {
    u32 wide, narrow;  // one of the two is zero
    Kind kind;

    DEVICE float widened() const {
      return kind == kHalf ? widen(Half{u16(narrow)}) : __uint_as_float(wide | narrow << 16);
    }
  };

  // A null array gives zeros.
  DEVICE Fetched fetch(int i, int j = 0) const {
    const char* address = data + i * stride[0] + j * stride[1];
    // Even a reference that is never read must be aligned.
    return {ptx::load_bits_if(data && kind == kFloat, *(const float*)(u64(address) & ~u64(3))),
            ptx::load_bits_if(data && kind != kFloat, *(const u16*)address), kind};
  }

  DEVICE void store(int i, int j, float x) const {
    char* address = data + i * stride[0] + j * stride[1];
    if (kind == kFloat) {
      *(float*)address = x;
    } else {
      *(u16*)address = kind == kHalf ? narrow<Half>(x).bits : narrow<BFloat16>(x).bits;
    }
  }
};

}  // namespace common
