// RWKV-8's forward pass, except for the division by the sum of q. With m = rho_norm + eps:
//
//     part_t = sum over channels of (q_t / m) rho          total_t = sum over channels of q_t
//     rho = d rho + q_t (x) v_t                            rho_norm = d rho_norm + q_t
//
// Each block sums over its own channels; combine.cuh adds up the blocks' sums and divides.
// sweep.cuh describes the roles, the barriers and the precision.
#pragma once

#include "rwkv8/pairs.cuh"
#include "rwkv8/patch.cuh"
#include "rwkv8/write_keys.cuh"

namespace rwkv8::forward {

template <class Config>
struct Call {
  Sweep<Config> sweep;
  View<float, 4> rho_out;  // null when unwanted
  View<float, 3> rho_norm_out;
  View<typename Config::Part, 5> parts;  // [split, batch, head, token, column]
  View<float, 4> totals;                 // [split, batch, head, token]
};

template <class Config>
struct Shared {
  struct Chunk {
    common::SharedBlocks<Config::kLimbs> keys, readers;
    Scores<Config::kLimbs> scores;
    ChannelValues decay;
  };
  Chunks<Config, Chunk> chunks;
  ChunkScan<Config::kChunks> norms;
  Staging<Config, 1> staging;
  QueryStaging<Config> queries;
};

template <class Config>
struct ChannelWarp : KeyWriter<Config> {
  using KeyWriter<Config>::job, KeyWriter<Config>::channel;
  struct Nothing {};

  const Call<Config>& call;
  const bool accumulates;  // adds to the totals of the block's earlier slabs

  DEVICE ChannelWarp(const Call<Config>& call, const Job<Config>& job, int slab)
      : KeyWriter<Config>(job, slab, ptx::shared_memory<Shared<Config>>().queries),
        call(call),
        accumulates(slab >= job.sweep.splits) {}

  DEVICE Nothing prepare(int chunk) {
    auto& shared = ptx::shared_memory<Shared<Config>>();
    auto written = this->template write<true>(shared, chunk);
    Steps c, readers;
    channel.from_start(0, [&](int i, Dual power) {
      c[i] = __fdividef(written.q[i], written.norm + kEpsilon);
      readers[i] = c[i] * power.value;
      written.norm = fmaf(written.norm, channel.decay, written.q[i]);
    });
    shared.chunks[chunk].readers.write(readers);
    shared.chunks[chunk].scores.compute(c, written.q, channel.decay);
    const float total = common::sum_lanes_scattered<32>(written.q);
    if (lane() < kChunk && job.is_token(chunk, lane())) {
      float& target = job.head_slice(call.totals[job.split])[job.token(chunk, lane())];
      target = accumulates ? target + total : total;
    }
    return {};
  }

  DEVICE void conclude(int, Nothing) {}

  DEVICE void finish(const Job<Config>& job) {
    if (job.warp == 0 && channel.inside && call.rho_norm_out.data) {
      job.head_slice(call.rho_norm_out)[channel.index] = this->carried_norm;
    }
  }
};

template <class Config>
struct ColumnWarp {
  static constexpr bool kUnrolls = false;
  const Call<Config>& call;
  const Job<Config>& job;
  const int slab;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  RowReader<Config, Job<Config>, 1> reader{job, shared.staging, call.sweep.value};
  PartWriter<Config, Job<Config>> part{job, call.parts, slab};
  Patch<Config> rho{job, slab, call.sweep.rho};

  DEVICE void step(int chunk) {
    const auto& operands = shared.chunks[chunk];
    const common::Quad decay = operands.decay.of_rows();
    const auto value = reader.take(chunk).value.transposed();
    const auto scores = operands.scores.of_lane[lane()];
    Accumulator sums[2] = {product(scores, value.block[0]), product(scores, value.block[1])};
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      read_rows<Config::kRowLimbs>(sums, operands.readers.load_transposed_left(a), rho.operand(a));
      rho.advance(a, decay, operands.keys, value);
    }
    part.put(chunk, sums);
  }

  DEVICE void finish(const Job<Config>& job) { rho.store(job, slab, call.rho_out); }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  run_roles<ChannelWarp<Config>, ColumnWarp<Config>, Config, false>(call);
}

}  // namespace rwkv8::forward
