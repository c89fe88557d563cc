// Which slot of a pool a row of the batch uses.
#pragma once

#include "ptx/types.cuh"

namespace gdn {

// A vector has a stride of zero for the token.
struct Slots {
  const char* data;
  i64 stride[2];
  i64 bytes_each;
  i64 pool_size;

  // -1 for an entry outside the pool, and `otherwise` if there are no entries.
  DEVICE i64 load(int row, int token, i64 otherwise) const {
    if (!data) return otherwise;
    const char* place = data + row * stride[0] + token * stride[1];
    const i64 slot = bytes_each == 8 ? *(const i64*)place : *(const int*)place;
    return u64(slot) < u64(pool_size) ? slot : -1;
  }
};

}  // namespace gdn
