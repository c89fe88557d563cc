// The first half of RWKV-8's backward pass. It runs the state forwards again and, with G the
// gradient of the context, computes for each token and channel
//
//     p_t = rho G_t / (rho_norm + eps)
//
// It leaves p, and what else reverse.cuh needs, in Recalled and Agreements. sweep.cuh describes
// those, and the roles, the barriers and the precision.
#pragma once

#include "rwkv8/pairs.cuh"
#include "rwkv8/patch.cuh"
#include "rwkv8/write_keys.cuh"

namespace rwkv8::recall {

template <class Config>
struct Call {
  Sweep<Config> sweep;
  View<const typename Config::Element, 4> grad_context;
  Recalled* recalled;
  Agreements* agreements;
};

template <class Config>
struct Shared {
  struct Chunk {
    common::SharedBlocks<Config::kLimbs> keys;
    ColumnReads<Config::kPatches, 3> column_reads;
    ChannelValues decay;
  };
  Chunks<Config, Chunk> chunks;
  ChunkScan<Config::kChunks> norms;
  Staging<Config, 2> staging;
  QueryStaging<Config> queries;
};

template <class Config>
struct ChannelWarp : KeyWriter<Config> {
  using KeyWriter<Config>::job, KeyWriter<Config>::channel;
  using Written = typename KeyWriter<Config>::Written;

  const int slab;
  Recalled* const slab_recalled;
  Agreements* const head_agreements;

  DEVICE ChannelWarp(const Call<Config>& call, const Job<Config>& job, int slab)
      : KeyWriter<Config>(job, slab, ptx::shared_memory<Shared<Config>>().queries),
        slab(slab),
        slab_recalled(job.head_entries(call.recalled + slab, job.sweep.slabs)),
        head_agreements(job.head_entries(call.agreements, 1)) {}

  DEVICE Written prepare(int chunk) {
    return this->template write<false>(ptx::shared_memory<Shared<Config>>(), chunk);
  }

  DEVICE void conclude(int chunk, const Written& written) {
    auto& column_reads = ptx::shared_memory<Shared<Config>>().chunks[chunk].column_reads;
    Recalled& recalled = slab_recalled[i64(chunk) * job.sweep.slabs];
    float norm = recalled.norm[lane()] = written.norm, terms[2 * kChunk];
    common::Quad p;
    Steps reads;
    column_reads.load(reads);
    channel.from_start(0, [&](int i, Dual power) { reads[i] *= power.value; });
    // All slabs compute the same agreements, so only slab 0 stores them: transposed, and in the
    // reverse sweep's order.
    const auto agreements = column_reads.agreements([&](int i, int n, const common::Quad& x) {
      float* corner = head_agreements[chunk].at[0].at + (kChunk * kChunk - 1 - i - 4 * n * kChunk);
#pragma unroll
      for (int j = 0; j < 4; ++j) ptx::store_if(slab == 0, corner[-j * kChunk], x.at[j]);
    });
    read_earlier_steps(written.q, channel.decay, agreements, [&](int i, Dual earlier) {
      p.at[i % 4] = __fdividef(reads[i] + earlier.value, norm + kEpsilon);
      if (i % 4 == 3) recalled.p[i / 4][lane()] = p;
      norm = fmaf(norm, channel.decay, written.q[i]);
      terms[i] = written.q[i];
      terms[kChunk + i] = written.q[i] * p.at[i % 4];
    });
    recalled.sums[lane()] = common::sum_lanes_scattered<32>(terms);
  }

  DEVICE void finish(const Job<Config>&) {}
};

template <class Config>
struct ColumnWarp {
  static constexpr bool kUnrolls = Config::kStages > 0 && sizeof(typename Config::Element) == 2;
  const Call<Config>& call;
  const Job<Config>& job;
  const int slab;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  RowReader<Config, Job<Config>, 2> reader{job, shared.staging, call.sweep.value,
                                           call.grad_context};
  Patch<Config> rho{job, slab, call.sweep.rho};

  DEVICE void step(int chunk) {
    auto& operands = shared.chunks[chunk];
    const common::Quad decay = operands.decay.of_rows();
    const auto [value, grad] = reader.take(chunk);
    const auto transposed_value = value.transposed();
    Accumulator reads[3];
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      const auto state = rho.operand(a);
      rho.advance(a, decay, operands.keys, transposed_value);
      reads[a] = product(state, grad);
    }
    reads[2] = product(grad, value);
    // The stores come last, because no later load from shared memory could be scheduled ahead of
    // them.
    operands.column_reads.store(job.warp, reads);
  }

  DEVICE void finish(const Job<Config>&) {}
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  run_roles<ChannelWarp<Config>, ColumnWarp<Config>, Config, false>(call);
}

}  // namespace rwkv8::recall
