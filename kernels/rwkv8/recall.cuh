// The first half of RWKV-8's backward pass: it runs the state forwards again, and leaves
//
//     p_t = rho G_t / (rho_norm + eps)
//
// for each token and channel, with the other things that reverse.cuh needs. sweep.cuh has the
// roles.
#pragma once

#include "rwkv8/pairs.cuh"
#include "rwkv8/patch.cuh"
#include "rwkv8/writing.cuh"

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
    Findings<Config::kPatches, 3> findings;
    ChannelValues decay;
  };
  Chunks<Config, Chunk> chunks;
  Relay<Config::kChunks> norms;
  Staging<Config, 2> staging;
  QueryStaging<Config> queries;
};

template <class Config>
struct ByChannel : Writing<Config> {
  using Writing<Config>::job, Writing<Config>::channel;
  using Written = typename Writing<Config>::Written;

  const int slab;
  Recalled* const of_slab;
  Agreements* const of_head;

  DEVICE ByChannel(const Call<Config>& call, const Job<Config>& job, int slab)
      : Writing<Config>(job, slab, ptx::shared_memory<Shared<Config>>().queries),
        slab(slab),
        of_slab(job.records(call.recalled + slab, job.sweep.slabs)),
        of_head(job.records(call.agreements, 1)) {}

  DEVICE Written prepare(int chunk) {
    return this->template write<false>(ptx::shared_memory<Shared<Config>>(), chunk);
  }

  DEVICE void conclude(int chunk, const Written& written) {
    auto& findings = ptx::shared_memory<Shared<Config>>().chunks[chunk].findings;
    Recalled& recalled = of_slab[i64(chunk) * job.sweep.slabs];
    float norm = recalled.norm[lane()] = written.norm, terms[2 * kChunk];
    common::Quad p;
    Steps found;
    findings.load(found);
    channel.from_start(0, [&](int i, Dual reach) { found[i] *= reach.value; });
    // Every slab has the same agreements, so one leaves them.
    const auto agreements = findings.agreements([&](int i, int n, const common::Quad& x) {
      float* corner = of_head[chunk].at[0].at + (kChunk * kChunk - 1 - i - 4 * n * kChunk);
#pragma unroll
      for (int j = 0; j < 4; ++j) ptx::store_if(slab == 0, corner[-j * kChunk], x.at[j]);
    });
    read_earlier_steps(written.q, channel.decay, agreements, [&](int i, Dual earlier) {
      p.at[i % 4] = __fdividef(found[i] + earlier.value, norm + kEpsilon);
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
struct ByColumn {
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
    Accumulator found[3];
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      const auto state = rho.operand(a);
      rho.advance(a, decay, operands.keys, transposed_value);
      found[a] = product(state, grad);
    }
    found[2] = product(grad, value);
    // Last, because no load from shared memory can be scheduled ahead of these stores.
    operands.findings.store(job.warp, found);
  }

  DEVICE void finish(const Job<Config>&) {}
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  run_roles<ByChannel<Config>, ByColumn<Config>, Config, false>(call);
}

}  // namespace rwkv8::recall
