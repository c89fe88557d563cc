// The second half of RWKV-8's backward pass, from the last token to the first. With A and a the
// gradients of rho and rho_norm, s = sum(q) + eps, r = q / s / (rho_norm + eps), and p from
// recall.cuh:
//
//     dq = (p - q.p / s) / s + A v + a           A = d A + r (x) G
//     dv = A^T q                                 a = d a - r p
//
// The decay's gradient is the sum of A * rho + a * rho_norm over the tokens. Rather than keep the
// history of rho, the sweep carries A' = d A' + A, the derivative of A by d: the sum of A * rho is
// that of q A' v, plus the last A' * rho_0. sweep.cuh has the roles; combine.cuh finishes.
#pragma once

#include "rwkv8/channel.cuh"
#include "rwkv8/patch.cuh"

namespace rwkv8::reverse {

template <class Config>
struct Call {
  Sweep<Config> sweep;
  View<const typename Config::Element, 4> grad_context;
  Recalled recalled;
  View<const float, 4> grad_rho;
  View<const float, 3> grad_rho_norm;
  View<typename Config::Element, 4> query_gradient;
  View<typename Config::Part, 5> parts;  // of dv: [split, batch, head, token, column]
  View<float, 4> rho_gradient;           // null when unwanted
  View<float, 3> rho_norm_gradient, decay_parts;
  i64 adds;  // earlier columns have left their share in what has no column axis
};

template <class Config>
struct Shared {
  struct Chunk {
    common::SharedBlocks<Config::kPlanes> keys, key_slopes, readers;
    Scores<Config::kPlanes> scores;
    Findings<Config::kPatches> findings;
    ByChannel decay, decay_slope;
  } chunks[Config::kChunks];
  Relay<Config::kChunks> relay;
  ByChannel slopes[kWarps<Config>];
};

template <class Config>
class Slab {
  using Job = rwkv8::Job<Config, true>;
  using Chunk = typename Shared<Config>::Chunk;

  const Call<Config>& call;
  const Job& job;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  const Channel<Job> channel;

  // By channel. The fetched values are the next round's.
  Fetched<typename Config::Element> fetched_q;
  Fetched<float> fetched_p;
  float fetched_norm, fetched_sum;
  Steps q, r, query_gradient;
  float carried_a, slope = 0.f;

  // By column.
  Patch<Config> gradient, derivative;  // A and A'
  Rows<Config> next_grad, next_value;
  float row_slopes[4] = {};

 public:
  DEVICE Slab(const Call<Config>& call, const Job& job, int slab)
      : call(call), job(job), channel(job, slab) {}

  DEVICE void run(int slab, bool add) {
    carried_a = channel.load_state(call.grad_rho_norm);
    fetch_channel(job.warp);
    fetch_rows(0);
    if (job.has_patch()) gradient.load(job, slab, call.grad_rho);
    for (int first = 0; first < job.chunks; first += Config::kChunks) {
      prepare(first + job.warp);
      __syncthreads();
      for (int c = 0; c < min(Config::kChunks, job.chunks - first) && job.has_patch(); ++c) {
        step(shared.chunks[c], first + c, add);
      }
      __syncthreads();
      if (job.has_chunk()) conclude(first + job.warp);
    }
    finish(slab);
  }

 private:
  DEVICE void fetch_channel(int chunk) {
    fetched_q = channel.fetch(call.sweep.query, chunk);
    fetched_p = channel.fetch(call.recalled.p, chunk);
    fetched_norm = fetched_sum = 0.f;
    if (chunk >= job.chunks) return;
    const int original = job.chunks - 1 - chunk;
    const auto sums = job.own(call.recalled.sums)[original];
    fetched_norm = job.own(call.recalled.norms)[original][channel.index];
#pragma unroll 4
    for (int slab = 0; slab < call.sweep.slabs; ++slab) fetched_sum += sums[slab * kSlab + lane()];
  }

  DEVICE void fetch_rows(int chunk) {
    next_grad = Rows<Config>::fetch(job, call.grad_context, chunk);
    next_value = Rows<Config>::fetch(job, call.sweep.value, chunk);
  }

  // All of dq but A v, and the operands of `step`. It has a block barrier.
  DEVICE void prepare(int chunk) {
    Steps p, norms, keys, key_slopes;
    Dual decay;
    if (job.has_chunk()) {
      fetched_q.widen(q);
      fetched_p.widen(p);
      const float inverse = __fdividef(1.f, fetched_sum + kEpsilon);
      float norm = fetched_norm, taken = 0.f;
      decay = channel.to_end(chunk, [&](int i, Dual reach) {
        const int token = kChunk - 1 - i;
        const float share = __shfl_sync(common::kAllLanes, inverse, token);
        const float mean = share * __shfl_sync(common::kAllLanes, fetched_sum, kChunk + token);
        query_gradient[i] = (p[i] - mean) * share;
        r[i] = __fdividef(q[i] * share, norm + kEpsilon);
        norms[i] = job.is_token(chunk, i) ? norm : 0.f;
        norm = fmaf(norm, channel.decay, q[i]);
        keys[i] = r[i] * reach.value;
        key_slopes[i] = r[i] * reach.slope;
        taken = fmaf(keys[i], p[i], taken);
      });
      Chunk& own = shared.chunks[job.warp];
      own.keys.write(keys);
      own.key_slopes.write(key_slopes);
      own.decay.at[lane()] = decay.value;
      own.decay_slope.at[lane()] = decay.slope;
      shared.relay.publish(job.warp, decay.value, -taken);
    }
    __syncthreads();
    if (!job.has_chunk()) return;
    float a = shared.relay.resolve(job.warp, carried_a);
    Steps readers;
    channel.from_start(chunk, [&](int i, Dual reach) {
      query_gradient[i] += a;
      slope = fmaf(a, norms[i], slope);
      if (job.is_token(chunk, i)) a = fmaf(a, channel.decay, -r[i] * p[i]);
      readers[i] = q[i] * reach.value;
    });
    shared.chunks[job.warp].readers.write(readers);
    shared.chunks[job.warp].scores.compute(q, r, channel.decay);
  }

  DEVICE void step(Chunk& operands, int chunk, bool add) {
    const Rows<Config> grad = next_grad, value = next_value;
    fetch_rows(chunk + 1);
    Accumulator sums[2];
    gradient.read_rows(sums, operands.readers, operands.scores.of_lane[lane()], grad);
    gradient.read_columns(operands.findings, job.warp, value, grad);
    // q A' v, summed over the chunk first, needs no operand made of A'.
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      const auto turned = value.block(b).turned();
#pragma unroll
      for (int a = 0; a < 2; ++a) add_slopes(a, b, product(operands.readers.load(a), turned));
    }
    derivative.advance(operands.decay, operands.key_slopes, grad);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int a = i / 16, b = i / 8 % 2, e = i % 8;
      derivative.at[a][b].value[e] +=
          operands.decay_slope.of_row(a, e) * gradient.at[a][b].value[e];
    }
    gradient.advance(operands.decay, operands.keys, grad);
    store_part<Config>(job, call.parts, chunk, add, sums);
  }

  DEVICE void add_slopes(int a, int b, const Accumulator& factor) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      row_slopes[2 * a + row_slot(e)] += derivative.at[a][b].value[e] * factor.value[e];
    }
  }

  DEVICE void conclude(int chunk) {
    fetch_channel(chunk + Config::kChunks);
    if (chunk >= job.chunks) return;
    shared.chunks[job.warp].findings.read(channel, chunk, r, [&](int i, Dual found) {
      query_gradient[i] += found.value;
      slope = fmaf(q[i], found.slope, slope);
    });
    if (call.adds) {
      channel.each(call.query_gradient, chunk,
                   [&](int i, auto& place) { query_gradient[i] += common::widen(place); });
    }
    channel.each(call.query_gradient, chunk, [&](int i, auto& place) {
      place = common::narrow<typename Config::Element>(query_gradient[i]);
    });
  }

  DEVICE void finish(int slab) {
    ByChannel& own = shared.slopes[job.warp];
    own.at[lane()] = slope;
    __syncwarp();
    if (job.has_patch()) {
      gradient.store(job, slab, call.rho_gradient);
      Patch<Config> rho;
      rho.load(job, slab, call.sweep.rho);
#pragma unroll
      for (int i = 0; i < 4; ++i) add_slopes(i / 2, i % 2, rho.at[i / 2][i % 2]);
      own.at[8 * (lane() % 4) + lane() / 4] += common::sum_lanes_scattered<4>(row_slopes);
    }
    __syncthreads();
    if (job.warp > 0 || !channel.inside) return;
    float total = 0.f;
#pragma unroll
    for (const ByChannel& each : shared.slopes) total += each.at[lane()];
    const auto deliver = [&](View<float, 3> array, float x) {
      float& place = job.own(array)[channel.index];
      if (array.data) place = call.adds ? place + x : x;
    };
    deliver(call.decay_parts, total);
    deliver(call.rho_norm_gradient, carried_a);
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  const Job<Config, true> job(call.sweep);
  job.each_slab([&](int slab, bool add) { Slab<Config>(call, job, slab).run(slab, add); });
}

}  // namespace rwkv8::reverse
