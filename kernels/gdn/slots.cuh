// Maps a row of the batch to its slot in a pool of states or convolution histories.
#pragma once

#include "ptx/pdl.cuh"

namespace gdn {

// Slot numbers [row, token], as int32 or int64. With one slot a row, the token's stride is zero.
struct Slots {
  const char* data;
  i64 stride[2];
  i64 bytes_each;
  i64 pool_size;

  // Returns -1 for a slot outside the pool, and `otherwise` if the call gave no slots.
  DEVICE i64 load(int row, int token, i64 otherwise) const {
    if (!data) return otherwise;
    const char* address = data + row * stride[0] + token * stride[1];
    const i64 slot = bytes_each == 8 ? *(const i64*)address : *(const int*)address;
    return u64(slot) < u64(pool_size) ? slot : -1;
  }

  // A row's slot as it is before the previous kernel has ended, for a prefetch.
  DEVICE i64 guess(int row) const {
    const int slot = data ? ptx::peek((const int*)(data + row * stride[0])) : row;
    return !data || u32(slot) < u64(pool_size) ? slot : -1;
  }
};

}  // namespace gdn
