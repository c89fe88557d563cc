// RWKV-8's forward pass, but for the division by the sum of q. With m = rho_norm + eps:
//
//     part_t = sum over channels of (q_t / m) rho          total_t = sum over channels of q_t
//     rho = d rho + q_t (x) v_t                            rho_norm = d rho_norm + q_t
//
// Each block sums over its own channels, and combine.cuh finishes. sweep.cuh has the roles.
#pragma once

#include "rwkv8/channel.cuh"
#include "rwkv8/patch.cuh"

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
    common::SharedBlocks<Config::kPlanes> keys, readers;
    Scores<Config::kPlanes> scores;
    ByChannel decay;
  } chunks[Config::kChunks];
  Relay<Config::kChunks> norms;
};

template <class Config>
DEVICE void run_slab(const Call<Config>& call, const Job<Config>& job, int slab, bool add) {
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const Sweep<Config>& sweep = call.sweep;
  const Channel channel(job, slab);
  float carried_norm = channel.load_state(sweep.rho_norm);
  auto next_query = channel.fetch(sweep.query, job.warp);
  auto next_value = Rows<Config>::fetch(job, sweep.value, 0);
  Patch<Config> rho;
  if (job.has_patch()) rho.load(job, slab, sweep.rho);

  for (int first = 0; first < job.chunks; first += Config::kChunks) {
    const int chunk = first + job.warp;
    Steps q, keys;
    float decay;
    if (job.has_chunk()) {
      next_query.widen(q);
      next_query = channel.fetch(sweep.query, chunk + Config::kChunks);
      decay = decay_keys(keys, q, channel, chunk, shared.norms);
    }
    __syncthreads();
    if (job.has_chunk()) {
      auto& own = shared.chunks[job.warp];
      own.keys.write(keys);
      own.decay.at[lane()] = decay;
      float norm = shared.norms.resolve(job.warp, carried_norm);
      Steps c, readers;
      channel.from_start(chunk, [&](int i, Dual reach) {
        c[i] = __fdividef(q[i], norm + kEpsilon);
        readers[i] = c[i] * reach.value;
        norm = fmaf(norm, channel.decay, q[i]);
      });
      own.readers.write(readers);
      own.scores.compute(c, q, channel.decay);
      const float total = common::sum_lanes_scattered<32>(q);
      if (lane() < kChunk && job.is_token(chunk, lane())) {
        float& place = job.own(call.totals[job.split])[job.token(chunk, lane())];
        place = add ? place + total : total;
      }
    }
    __syncthreads();
    for (int c = 0; c < min(Config::kChunks, job.chunks - first) && job.has_patch(); ++c) {
      const auto& operands = shared.chunks[c];
      const Rows<Config> value = next_value;
      next_value = Rows<Config>::fetch(job, sweep.value, first + c + 1);
      Accumulator sums[2];
      rho.read_rows(sums, operands.readers, operands.scores.of_lane[lane()], value);
      rho.advance(operands.decay, operands.keys, value);
      store_part<Config>(job, call.parts, first + c, add, sums);
    }
  }
  if (job.has_patch()) rho.store(job, slab, call.rho_out);
  // Even with no token, every warp must have read the norm before it is overwritten.
  __syncthreads();
  if (job.warp == 0 && channel.inside && call.rho_norm_out.data) {
    job.own(call.rho_norm_out)[channel.index] = carried_norm;
  }
}

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const Job<Config> job(call.sweep);
  job.each_slab([&](int slab, bool add) { run_slab(call, job, slab, add); });
}

}  // namespace rwkv8::forward
