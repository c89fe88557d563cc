// The first half of RWKV-8's backward pass: it runs the state forwards again, and leaves
//
//     p_t = rho G_t / (rho_norm + eps)
//
// for each token and channel, with the other things that reverse.cuh needs. sweep.cuh has the
// roles.
#pragma once

#include "rwkv8/channel.cuh"
#include "rwkv8/patch.cuh"

namespace rwkv8::recall {

template <class Config>
struct Call {
  Sweep<Config> sweep;
  View<const typename Config::Element, 4> grad_context;
  Recalled* recalled;
};

template <class Config>
struct Shared {
  struct Chunk {
    common::SharedBlocks<Config::kPlanes> keys;
    Findings<Config::kPatches> findings;
    ChannelValues decay;
  };
  Chunks<Config, Chunk> chunks;
  Relay<Config::kChunks> norms;
};

template <class Config>
struct ByChannel : Writing<Config> {
  using Writing<Config>::job, Writing<Config>::channel;
  using Written = typename Writing<Config>::Written;

  Recalled* const of_slab;

  DEVICE ByChannel(const Call<Config>& call, const Job<Config>& job, int slab)
      : Writing<Config>{job, {job, slab}}, of_slab(call.recalled + slab) {}

  DEVICE Written prepare(int chunk) {
    return this->write(ptx::shared_memory<Shared<Config>>(), chunk);
  }

  DEVICE void conclude(int chunk, const Written& written) {
    auto& findings = ptx::shared_memory<Shared<Config>>().chunks[chunk].findings;
    Recalled& recalled = *job.recalled(of_slab, chunk);
    float norm = recalled.norm[lane()] = written.norm, terms[2 * kChunk];
    common::Quad p;
    findings.read(channel, chunk, written.q, [&](int i, Dual found) {
      p.at[i % 4] = __fdividef(found.value, norm + kEpsilon);
      if (i % 4 == 3) recalled.p[i / 4][lane()] = p;
      norm = fmaf(norm, channel.decay, written.q[i]);
      terms[i] = written.q[i];
      terms[kChunk + i] = written.q[i] * p.at[i % 4];
    });
    recalled.sums[lane()] = common::sum_lanes_scattered<32>(terms);
  }

  DEVICE void finish() {}
};

template <class Config>
struct ByColumn {
  const Call<Config>& call;
  const Job<Config>& job;
  const int slab;
  RowReader<Config, Job<Config>> values{job, call.sweep.value}, grads{job, call.grad_context};
  Patch<Config> rho{job, slab, call.sweep.rho};

  DEVICE void step(int chunk) {
    auto& operands = ptx::shared_memory<Shared<Config>>().chunks[chunk];
    const auto value = values.take(chunk), grad = grads.take(chunk);
#pragma unroll
    for (int a = 0; a < 2; ++a) operands.findings.store(job.warp, a, product(rho.operand(a), grad));
    operands.findings.store(job.warp, 2, product(grad, value));
    rho.advance(operands.decay, operands.keys, value.turned());
  }

  DEVICE void finish() {}
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  run_roles<ByChannel<Config>, ByColumn<Config>, Config, false>(call);
}

}  // namespace rwkv8::recall
