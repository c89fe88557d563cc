// The second of the two float32 kernels. It walks a sequence's prepared chunks. prepared.cuh has
// the formulas, and says where precision is lost.
//
// A cluster of two blocks owns one head of one sequence, and each block owns 64 of its value
// columns. The warp roles in each block are:
//
//     warps 0-3   consumer   holds S and turns V into O                            consumer.cuh
//     warps 4-7   epilogue   stores O; for the layer, applies its norm and gate    epilogue.cuh
//     warp 8      producer   loads the block's V, and half of the Keys and of the
//                            PreparedChunk for both blocks
//
// shared.cuh lists who arrives at and waits on each barrier.
#pragma once

#include "gdn/sm90_fp32/consumer.cuh"
#include "gdn/sm90_fp32/epilogue.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/pdl.cuh"
#include "ptx/registers.cuh"

namespace gdn::sm90_fp32::scan {

constexpr int kThreads = 3 * kWarpgroup;

template <class Data>
DEVICE void load_half_for_both(Data& target, const Data& source, ptx::Mbarrier& stage_full) {
  constexpr int kHalf = sizeof(Data) / kBlocks;
  constexpr u16 kBothBlocks = 0b11;
  ptx::multicast_bytes((char*)&target + rank() * kHalf, (const char*)&source + rank() * kHalf,
                       kHalf, stage_full, kBothBlocks);
}

// The producer warp. Values past the sequence's end become zeros.
template <class Config>
DEVICE void produce(const Job<Config>& job, const PreparedChunks<Config::kLimbs>& prepared_chunks,
                    Shared<Config>& shared) {
  const Call<Config>& call = job.call;
  const float* values = job.v()[lane() / 16].data + job.first_column + lane() % 16 * 4;
  i64 global_chunk = prepared_chunks.chunk_index.first_of(call, job.sequence);
  for (int chunk = 0; chunk * kChunk < job.length; ++chunk, ++global_chunk) {
    auto& stage = shared.stage(chunk);
    ptx::Mbarrier& stage_full = shared.stage_full[chunk];
    shared.stage_empty.wait_for_predecessor(chunk);
    if (lane() == 0) {
      ptx::arrive_expecting(stage_full, sizeof(stage.keys) + sizeof(stage.prepared));
      load_half_for_both(stage.keys,
                         prepared_chunks.keys[global_chunk * call.key_heads + job.key_head],
                         stage_full);
      load_half_for_both(stage.prepared,
                         prepared_chunks.data[global_chunk * call.value_heads + job.head],
                         stage_full);
    }
    __syncwarp();
#pragma unroll
    for (int top = 0; top < kChunk; top += 2) {
      const int t = top + lane() / 16;
      ptx::start_copy(&stage.values.rows[t][lane() % 16], values, t < job.length - chunk * kChunk);
      ptx::walk(values, 2 * call.v.stride[1]);
    }
    ptx::arrive_after_copies(stage_full);
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call, const PreparedChunks<Config::kLimbs>& prepared_chunks,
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
    consume(job, shared, warp);
  } else if (warp < 8) {
    ptx::grow_registers<224>();
    run_epilogue(job, layer, shared, warp - 4);
  } else {
    ptx::shrink_registers<40>();
    if (warp == 8) produce(job, prepared_chunks, shared);
  }
  // Neither block may exit while the other can still access its shared memory.
  __syncwarp();
  ptx::cluster_sync();
}

}  // namespace gdn::sm90_fp32::scan
