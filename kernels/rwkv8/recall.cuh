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
  Recalled recalled;
};

template <class Config>
struct Shared {
  struct Chunk {
    common::SharedBlocks<Config::kPlanes> keys;
    Findings<Config::kPatches> findings;
    ByChannel decay;
  } chunks[Config::kChunks];
  Relay<Config::kChunks> norms;
};

template <class Config>
DEVICE void run_slab(const Call<Config>& call, const Job<Config>& job, int slab) {
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const Sweep<Config>& sweep = call.sweep;
  const Channel channel(job, slab);
  float carried_norm = channel.load_state(sweep.rho_norm);
  auto next_query = channel.fetch(sweep.query, job.warp);
  auto next_value = Rows<Config>::fetch(job, sweep.value, 0);
  auto next_grad = Rows<Config>::fetch(job, call.grad_context, 0);
  Patch<Config> rho;
  if (job.has_patch()) rho.load(job, slab, sweep.rho);

  for (int first = 0; first < job.chunks; first += Config::kChunks) {
    const int chunk = first + job.warp;
    Steps q;
    float norm;
    if (job.has_chunk()) {
      next_query.widen(q);
      next_query = channel.fetch(sweep.query, chunk + Config::kChunks);
      Steps keys;
      auto& own = shared.chunks[job.warp];
      own.decay.at[lane()] = decay_keys(keys, q, channel, chunk, shared.norms);
      own.keys.write(keys);
    }
    __syncthreads();
    if (job.has_chunk()) norm = shared.norms.resolve(job.warp, carried_norm);
    for (int c = 0; c < min(Config::kChunks, job.chunks - first) && job.has_patch(); ++c) {
      auto& operands = shared.chunks[c];
      const Rows<Config> value = next_value, grad = next_grad;
      next_value = Rows<Config>::fetch(job, sweep.value, first + c + 1);
      next_grad = Rows<Config>::fetch(job, call.grad_context, first + c + 1);
      rho.read_columns(operands.findings, job.warp, grad, value);
      rho.advance(operands.decay, operands.keys, value);
    }
    __syncthreads();
    if (job.has_chunk() && chunk < job.chunks) {
      job.own(call.recalled.norms)[chunk][channel.index] = norm;
      Steps p;
      float terms[2 * kChunk];
      shared.chunks[job.warp].findings.read(channel, chunk, q, [&](int i, Dual found) {
        p[i] = __fdividef(found.value, norm + kEpsilon);
        norm = fmaf(norm, channel.decay, q[i]);
        terms[i] = q[i];
        terms[kChunk + i] = q[i] * p[i];
      });
      channel.each(call.recalled.p, chunk, [&](int i, float& place) { place = p[i]; });
      job.own(call.recalled.sums)[chunk][channel.index] = common::sum_lanes_scattered<32>(terms);
    }
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const Job<Config> job(call.sweep);
  job.each_slab([&](int slab, bool) { run_slab(call, job, slab); });
}

}  // namespace rwkv8::recall
