// Walks a sequence's chunks, given the records of prepared.cuh.
//
// A cluster of two blocks owns one head of one sequence, 64 value columns each. In each block:
//
//     warps 0-3   carry    hold S and turn V into O                     carry.cuh
//     warps 4-7   finish   O out; for the layer, its norm and gate too  finish.cuh
//     warp 8      load     its V, and half of the keys and the record for both blocks
//
// shared.cuh lists who arrives at and waits on each barrier.
#pragma once

#include "gdn/sm90_fp32/carry.cuh"
#include "gdn/sm90_fp32/finish.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/pdl.cuh"
#include "ptx/registers.cuh"

namespace gdn::sm90_fp32::scan {

constexpr int kThreads = 3 * kWarpgroup;

template <class Whole>
DEVICE void load_half_for_both(Whole& target, const Whole& source, ptx::Mbarrier& loaded) {
  constexpr int kHalf = sizeof(Whole) / kBlocks;
  constexpr u16 kBothBlocks = 0b11;
  ptx::multicast_bytes((char*)&target + rank() * kHalf, (const char*)&source + rank() * kHalf,
                       kHalf, loaded, kBothBlocks);
}

// Values past the sequence's end become zeros.
template <class Config>
DEVICE void load(const Job<Config>& job, const PreparedChunks<Config::kLimbs>& records,
                 Shared<Config>& shared) {
  const Call<Config>& call = job.call;
  const float* values = job.v()[lane() / 16].data + job.first_column + lane() % 16 * 4;
  i64 place = records.chunk_index.first_of(call, job.sequence);
  for (int chunk = 0; chunk * kChunk < job.length; ++chunk, ++place) {
    auto& stage = shared.stage(chunk);
    ptx::Mbarrier& loaded = shared.loaded[chunk];
    shared.stage_free.wait_for_predecessor(chunk);
    if (lane() == 0) {
      ptx::arrive_expecting(loaded, sizeof(stage.keys) + sizeof(stage.record));
      load_half_for_both(stage.keys, records.keys[place * call.key_heads + job.key_head], loaded);
      load_half_for_both(stage.record, records.data[place * call.value_heads + job.head], loaded);
    }
    __syncwarp();
#pragma unroll
    for (int top = 0; top < kChunk; top += 2) {
      const int t = top + lane() / 16;
      ptx::start_copy(&stage.values.rows[t][lane() % 16], values, t < job.length - chunk * kChunk);
      ptx::walk(values, 2 * call.v.stride[1]);
    }
    ptx::arrive_after_copies(loaded);
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call, const PreparedChunks<Config::kLimbs>& records,
                const Layer<Config>& layer) {
  static_assert(Config::kKeySize == kSize && Config::kValueSize == kSize);
  auto& shared = ptx::shared_memory<Shared<Config>>();
  if (threadIdx.x == 0) shared.init_barriers();
  ptx::cluster_sync();
  ptx::wait_for_previous_kernel();
  const Job<Config> job(call);
  const int warp = common::warp();

  if (warp < 4) {
    ptx::grow_registers<240>();
    carry(job, shared, warp);
  } else if (warp < 8) {
    ptx::grow_registers<224>();
    finish(job, layer, shared, warp - 4);
  } else {
    ptx::shrink_registers<40>();
    if (warp == 8) load(job, records, shared);
  }
  // Neither block may leave while the other can still reach into its shared memory.
  __syncwarp();
  ptx::cluster_sync();
}

}  // namespace gdn::sm90_fp32::scan
