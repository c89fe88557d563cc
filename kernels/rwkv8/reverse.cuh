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
  Recalled* recalled;
  View<const float, 4> grad_rho;
  View<const float, 3> grad_rho_norm;
  View<typename Config::Element, 4> query_gradient;
  View<typename Config::Part, 5> parts;  // of dv: [split, batch, head, token, column]
  View<float, 4> rho_gradient;           // null when unwanted
  View<float, 3> rho_norm_gradient, decay_parts;
  int adds;      // earlier columns have left their share in what has no column axis
  int summands;  // the slabs whose `sums` make up a token's
};

template <class Config>
using Job = rwkv8::Job<Config, true>;

template <class Config>
struct Shared {
  struct Chunk {
    common::SharedBlocks<Config::kPlanes> keys, key_slopes, readers;
    Scores<Config::kPlanes> scores;
    Findings<Config::kPatches> findings;
    ChannelValues decay, decay_slope;
  };
  Chunks<Config, Chunk> chunks;
  Relay<Config::kChunks> relay;
  ChannelValues slopes[kThreads<Config> / 32];

  // Every warp hands in its share of the decay's gradient, in `slopes`, and then calls this.
  DEVICE float add_slopes() {
    ptx::sync_threads<3, kThreads<Config>>();
    float total = 0.f;
#pragma unroll
    for (const ChannelValues& each : slopes) total += each.at[lane()];
    return total;
  }
};

template <class Config>
class ByChannel {
  const Call<Config>& call;
  const Job<Config>& job;
  const int slab;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  const Channel<Job<Config>> channel{job, slab};
  float carried_a = channel.load_state(call.grad_rho_norm), slope = 0.f;

  // Of the next chunk to be prepared.
  Fetched<typename Config::Element> next_q;
  common::Quad next_p[kChunk / 4] = {};
  float next_norm = 0.f, next_sum = 0.f;

 public:
  struct Prepared {
    Steps q;
  };

  DEVICE ByChannel(const Call<Config>& call, const Job<Config>& job, int slab)
      : call(call), job(job), slab(slab) {
    fetch(common::warp());  // asked for anew, or the first chunk's tokens would fill registers
  }

  DEVICE Prepared prepare(int chunk) {
    auto& own = shared.chunks[chunk];
    Prepared x;
    next_q.widen(x.q);
    const float inverse = __fdividef(1.f, next_sum + kEpsilon);
    float norm = next_norm, all_taken = 0.f;
    Steps r, query_gradient, taken, norms, keys, key_slopes, readers;
    const Dual decay = channel.to_end(chunk, [&](int i, Dual reach) {
      const int token = kChunk - 1 - i;
      const float p = next_p[token / 4].at[token % 4];
      const float share = __shfl_sync(common::kAllLanes, inverse, token);
      const float mean = share * __shfl_sync(common::kAllLanes, next_sum, kChunk + token);
      query_gradient[i] = (p - mean) * share;
      r[i] = __fdividef(x.q[i] * share, norm + kEpsilon);
      taken[i] = r[i] * p;
      all_taken = fmaf(taken[i], reach.value, all_taken);
      norms[i] = norm;
      norm = fmaf(norm, channel.decay, x.q[i]);
      keys[i] = r[i] * reach.value;
      key_slopes[i] = r[i] * reach.slope;
    });
    own.keys.write(keys);
    own.key_slopes.write(key_slopes);
    own.decay.at[lane()] = decay.value;
    own.decay_slope.at[lane()] = decay.slope;

    float a = shared.relay.pass(job.warp, decay.value, -all_taken, carried_a);
    channel.from_start(chunk, [&](int i, Dual reach) {
      query_gradient[i] += a;
      readers[i] = x.q[i] * reach.value;
      if (!job.is_token(chunk, i)) return;
      slope = fmaf(a, norms[i], slope);
      a = fmaf(a, channel.decay, -taken[i]);
    });
    own.readers.write(readers);
    own.scores.compute(x.q, r, channel.decay);
    // Until `conclude` adds A v; in registers, two rounds of these would not fit.
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      own.scores.spare[0][i][lane()] = r[i];
      own.scores.spare[1][i][lane()] = query_gradient[i];
    }
    fetch(chunk + Config::kChunks);
    return x;
  }

  DEVICE void conclude(int chunk, const Prepared& x) {
    auto& own = shared.chunks[chunk];
    Steps r, query_gradient = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) r[i] = own.scores.spare[0][i][lane()];
    if (call.adds) channel.fetch(call.query_gradient, chunk).widen(query_gradient);
    own.findings.read(channel, chunk, r, [&](int i, Dual found) {
      query_gradient[i] += own.scores.spare[1][i][lane()] + found.value;
      slope = fmaf(x.q[i], found.slope, slope);
    });
    channel.store(call.query_gradient, chunk, query_gradient);
  }

  DEVICE void finish() {
    shared.slopes[Config::kPatches + job.warp].at[lane()] = slope;
    const float total = shared.add_slopes();
    const auto deliver = [&](View<float, 3> array, float x) {
      if (job.warp > 0 || !channel.inside || !array.data) return;
      float& place = job.own(array)[channel.index];
      place = call.adds ? place + x : x;
    };
    deliver(call.decay_parts, total);
    deliver(call.rho_norm_gradient, carried_a);
  }

 private:
  DEVICE void fetch(int chunk) {
    next_q = channel.fetch(call.sweep.query, chunk);
    next_norm = next_sum = 0.f;
#pragma unroll
    for (common::Quad& p : next_p) p = {};
    if (chunk >= job.chunks) return;
    const Recalled* recalled = job.recalled(call.recalled, job.chunks - 1 - chunk);
#pragma unroll
    for (int j = 0; j < kChunk / 4; ++j) next_p[j] = recalled[slab].p[j][lane()];
    next_norm = recalled[slab].norm[lane()];
#pragma unroll 4
    for (int each = 0; each < call.summands; ++each) next_sum += recalled[each].sums[lane()];
  }
};

template <class Config>
struct ByColumn {
  const Call<Config>& call;
  const Job<Config>& job;
  const int slab;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  Patch<Config> gradient{job, slab, call.grad_rho}, derivative{job, slab, {}};  // A and A'
  RowReader<Config, Job<Config>> grads{job, call.grad_context}, values{job, call.sweep.value};
  PartWriter<Config, Job<Config>> part{job, call.parts, slab};
  float row_slopes[4] = {};

  DEVICE void step(int chunk) {
    auto& operands = shared.chunks[chunk];
    const auto grad = grads.take(chunk), value = values.take(chunk);
    operands.findings.store(job.warp, 2, product(value, grad));
    const auto turned_grad = grad.turned();
    const auto scores = operands.scores.of_lane[lane()];
    Accumulator sums[2] = {product(scores, turned_grad.block[0]),
                           product(scores, turned_grad.block[1])};
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      const auto state = gradient.operand(a);
      operands.findings.store(job.warp, a, product(state, value));
      read_rows(sums, operands.readers.template load<true>(a), state);
    }
    part.put(chunk, sums);

    // q A' v, summed over the chunk first, needs no operand made of A'.
    const auto turned_value = value.turned();
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      const auto readers = operands.readers.load(a);
#pragma unroll
      for (int b = 0; b < 2; ++b) add_slopes(a, b, product(readers, turned_value.block[b]));
    }
    derivative.advance(operands.decay, operands.key_slopes, turned_grad);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int a = i / 16, b = i / 8 % 2, e = i % 8;
      derivative.at[a][b].value[e] +=
          operands.decay_slope.of_row(a, e) * gradient.at[a][b].value[e];
    }
    gradient.advance(operands.decay, operands.keys, turned_grad);
  }

  DEVICE void finish() {
    gradient.store(job, slab, call.rho_gradient);
    const Patch<Config> rho(job, slab, call.sweep.rho);
#pragma unroll
    for (int i = 0; i < 4; ++i) add_slopes(i / 2, i % 2, rho.at[i / 2][i % 2]);
    const u32 first = first_column_anew(job);
    shared.slopes[first / 32].at[first % 32 + lane() / 4] =
        common::sum_lanes_scattered<4>(row_slopes);
    shared.add_slopes();
  }

  DEVICE void add_slopes(int a, int b, const Accumulator& factor) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      row_slopes[2 * a + row_slot(e)] += derivative.at[a][b].value[e] * factor.value[e];
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  run_roles<ByChannel<Config>, ByColumn<Config>, Config, true>(call);
}

}  // namespace rwkv8::reverse
