// An integer argument, which the caller gives either as a number or as an array on the device.
#pragma once

#include "ptx/types.cuh"

namespace bdh {

struct Integers {
  const char* data;  // null for `number`
  i64 stride, bytes;
  i64 number;

  DEVICE i64 operator[](int i) const {
    if (!data) return number;
    return bytes == 8 ? *(const i64*)(data + i * stride) : *(const int*)(data + i * stride);
  }
};

}  // namespace bdh
