// out = codes * scale, in float32. There is one scale, or one for each run of `run` codes: a block
// of a packed state, or with kByToken a row of [B,H,T,E], whose heads share their token's. A block
// owns kBlockElements consecutive elements (common/flat.cuh).
#pragma once

#include "common/flat.cuh"
#include "lowbit/codes.cuh"
#include "ptx/pdl.cuh"

namespace lowbit::decode {

// The length of the runs. With kPowerOfTwo it is at least 4, so a quad of codes has one scale.
enum Runs { kOneScale, kPowerOfTwo, kAnyLength };

template <class Config>
struct Call {
  common::Flat<i8, Config::kDense> codes;
  float* out;
  Scale scale;  // the first run's; the others follow, `scale_stride` bytes apart
  i64 scale_stride;
  i64 run, log2_run;
  i64 tokens, batch_runs, batch_stride;  // for kByToken: T, H * T, and the scales' stride along B
};

template <class Config>
DEVICE float scale_of(const Call<Config>& call, i64 index) {
  if constexpr (Config::kRuns == kOneScale) return call.scale.load();
  index = min(index, call.codes.count - 1);
  const i64 number = Config::kRuns == kPowerOfTwo ? index >> call.log2_run : index / call.run;
  const i64 offset = Config::kByToken ? number / call.batch_runs * call.batch_stride +
                                            number % call.tokens * call.scale_stride
                                      : number * call.scale_stride;
  return *(const float*)((const char*)call.scale.pointer + offset);
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  ptx::wait_for_previous_kernel();
  common::visit_block(call.codes, blockIdx.x, [&](i64 first, const auto& codes) {
    const float shared_scale = scale_of(call, first);
    common::Vector<float, 4> x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = Config::kRuns == kAnyLength ? scale_of(call, first + i) : shared_scale;
      x.at[i] = ptx::multiply(codes.at[i], scale);
    }
    common::store_flat(call.out, first, call.codes.count, x);
  });
}

}  // namespace lowbit::decode
