// Packs each four codes along one axis into an int32 word, the first in the lowest byte, or unpacks
// them. Packing clamps -128 to -127.
//
// Both arrays are seen as [outer, axis, inner]. A thread owns one element of the result.
#pragma once

#include "common/flat.cuh"
#include "ptx/pdl.cuh"

namespace lowbit::words {

constexpr int kThreads = 256;

template <class Config>
struct Call {
  common::Flat<Choose<Config::kPack, i8, int>, Config::kDense> source;
  Choose<Config::kPack, int, i8>* target;
  i64 count;                // elements in the target
  i64 codes, words, inner;  // the axis's length in codes and in words; elements after the axis
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  ptx::wait_for_previous_kernel();
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= call.count) return;
  const i64 length = Config::kPack ? call.words : call.codes;
  const i64 inner = index % call.inner, along = index / call.inner % length;
  const i64 outer = index / call.inner / length;
  if constexpr (Config::kPack) {
    u32 word = 0;
    for (int j = 0; j < 4 && 4 * along + j < call.codes; ++j) {
      const int code = call.source[(outer * call.codes + 4 * along + j) * call.inner + inner];
      word |= u32(max(code, -127) & 0xff) << 8 * j;
    }
    call.target[index] = word;
  } else {
    const int word = call.source[(outer * call.words + along / 4) * call.inner + inner];
    call.target[index] = i8(word >> along % 4 * 8);
  }
}

}  // namespace lowbit::words
