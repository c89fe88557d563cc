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

#include "rwkv8/pairs.cuh"
#include "rwkv8/patch.cuh"
#include "rwkv8/strand.cuh"

namespace rwkv8::reverse {

template <class Config>
struct Call {
  Sweep<Config> sweep;
  View<const typename Config::Element, 4> grad_context;
  const Recalled* recalled;
  const Agreements* agreements;
  View<const float, 4> grad_rho;
  View<const float, 3> grad_rho_norm;
  View<typename Config::Element, 4> query_gradient;
  View<typename Config::Part, 5> parts;  // of dv: [split, batch, head, token, column]
  View<float, 4> rho_gradient;           // null when unwanted
  View<float, 3> rho_norm_gradient, decay_parts;
  int adds;      // earlier columns have left their share in what has no column axis
  int summands;  // the slabs whose `sums` make up a token's
};

// Loaded a round ahead. Adding them up then would wait for the loads.
constexpr int kEarlySums = 4;

template <class Config>
using Job = rwkv8::Job<Config, true>;

template <class Config>
struct Shared {
  struct Chunk {
    common::SharedBlocks<Config::kLimbs> keys, key_slopes, readers;
    Scores<Config::kRowLimbs> scores;
    Findings<Config::kPatches, 2> findings;
    Agreements agreements;
    Parked reaches;
    ChannelValues decay, decay_slope;
    common::Quad by_token[2][kChunk / 4];  // 1 / s, then q.p / s
  };
  Chunks<Config, Chunk> chunks;
  Relay<Config::kChunks> relay;
  Staging<Config, 2> staging;
  QueryStaging<Config> queries;
  ChannelValues slopes[kThreads<Config> / 32];

  // Every warp hands in its share of the decay's gradient, in `slopes`, and then calls this.
  DEVICE float add_slopes() {
    ptx::sync_threads<3, kThreads<Config>>();
    float total = 0.f;
#pragma unroll
    for (ChannelValues& each : slopes) total += each[lane()];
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
  QueryReader<Config, Job<Config>> query{channel, shared.queries};
  const Strand<Job<Config>, typename Config::Element> query_out{channel, call.query_gradient};
  const Recalled* const of_head = job.records(call.recalled, call.sweep.slabs);
  const Agreements* const agreements = job.records(call.agreements, 1);
  float carried_a = channel.load_state(call.grad_rho_norm), slope = 0.f;

  // Of the next chunk to be prepared.
  common::Quad next_p[kChunk / 4], next_agreements[2];
  float next_norm, next_sums[kEarlySums];

 public:
  struct Prepared {
    float a;  // before the chunk
  };

  DEVICE ByChannel(const Call<Config>& call, const Job<Config>& job, int slab)
      : call(call), job(job), slab(slab) {
    // The warp is asked for anew, or the first chunk's tokens would fill registers.
    if (job.chunks > 0) fetch(common::warp());
  }

  DEVICE Prepared prepare(int chunk) {
    auto& own = shared.chunks[chunk];
    Steps q, r, query_gradient, taken, norms, keys, key_slopes;
    query.take(chunk, q);
#pragma unroll
    for (int i = 0; i < 2; ++i) own.agreements.at[32 * i + lane()] = next_agreements[i];
    share_sums(chunk);
    float norm = next_norm;
    channel.to_end(0, [&](int i, Dual reach) {
      const int token = kChunk - 1 - i;
      const common::Quad shares = own.by_token[0][token / 4], means = own.by_token[1][token / 4];
      const float p = next_p[token / 4].at[token % 4], share = shares.at[token % 4];
      query_gradient[i] = (p - means.at[token % 4]) * share;
      r[i] = __fdividef(q[i] * share, norm + kEpsilon);
      taken[i] = r[i] * p;
      norms[i] = norm;
      norm = fmaf(norm, channel.decay, q[i]);
      keys[i] = r[i] * reach.value;
      key_slopes[i] = r[i] * reach.slope;
    });
    own.keys.write(keys);
    own.key_slopes.write(key_slopes);

    // Like A, a is what the chunk has added so far, plus the decayed a from before it.
    Steps reaches, readers, reader_slopes;
    float added = 0.f, reached_norms = 0.f;
    const Dual decay = channel.from_start(job.padding(chunk), [&](int i, Dual reach) {
      reaches[i] = reach.value;
      readers[i] = q[i] * reach.value;
      reader_slopes[i] = q[i] * reach.slope;
      query_gradient[i] += added;
      slope = fmaf(added, norms[i], slope);
      reached_norms = fmaf(reach.value, norms[i], reached_norms);
      added = fmaf(added, channel.decay, -taken[i]);
    });
    own.reaches.store(reaches);
    own.readers.write(readers);
    own.decay[lane()] = decay.value;
    own.decay_slope[lane()] = decay.slope;
    const float a = shared.relay.pass(job.warp, decay.value, added, carried_a);
    slope = fmaf(a, reached_norms, slope);

    fetch(chunk + Config::kChunks);
    own.scores.compute(q, r, channel.decay);
    // Until `conclude`; in registers, two rounds of these would not fit.
    own.scores.spare[0].store(reader_slopes);
    const auto agreement = [&](int i, int n) { return own.agreements.at[4 * i + n]; };
    read_earlier_steps(r, channel.decay, agreement, [&](int i, Dual earlier) {
      query_gradient[i] += earlier.value;
      slope = fmaf(q[i], earlier.slope, slope);
    });
    own.scores.spare[1].store(query_gradient);
    return {a};
  }

  // Adds what A and a from before the chunk give.
  DEVICE void conclude(int chunk, Prepared before) {
    auto& own = shared.chunks[chunk];
    Steps found, reaches, reader_slopes, query_gradient;
    own.findings.load(found);
    own.reaches.load(reaches);
    own.scores.spare[0].load(reader_slopes);
    own.scores.spare[1].load(query_gradient);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      query_gradient[i] = fmaf(reaches[i], found[i] + before.a, query_gradient[i]);
      slope = fmaf(reader_slopes[i], found[i], slope);
    }
    if (call.adds) {
      Steps earlier;
      query_out.take(chunk, query_out.fetch(chunk), earlier);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) query_gradient[i] += earlier[i];
    }
    query_out.store(chunk, query_gradient);
  }

  DEVICE void finish(const Job<Config>& job) {
    shared.slopes[Config::kPatches + job.warp][lane()] = slope;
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
    query.fetch(chunk);
    const Recalled* recalled = recalled_for(chunk);
#pragma unroll
    for (int j = 0; j < kChunk / 4; ++j) next_p[j] = recalled[slab].p[j][lane()];
    next_norm = recalled[slab].norm[lane()];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      next_agreements[i] = agreements[in_order(chunk)].at[32 * i + lane()];
#pragma unroll
    for (int each = 0; each < kEarlySums; ++each) {
      const u32 bits = ptx::load_bits_if(each < call.summands, recalled[each].sums[lane()]);
      next_sums[each] = __uint_as_float(bits);
    }
  }

  // A chunk past the end has q = 0, and any finite numbers will do for it.
  DEVICE int in_order(int chunk) const { return max(job.chunks - 1 - chunk, 0); }

  DEVICE const Recalled* recalled_for(int chunk) const {
    return of_head + i64(in_order(chunk)) * call.sweep.slabs;
  }

  DEVICE void share_sums(int chunk) {
    float sum = 0.f;
#pragma unroll
    for (const float each : next_sums) sum += each;
#pragma unroll 4
    for (int each = kEarlySums; each < call.summands; ++each) {
      sum += recalled_for(chunk)[each].sums[lane()];
    }
    const float share =
        __fdividef(1.f, __shfl_sync(common::kAllLanes, sum, lane() % kChunk) + kEpsilon);
    shared.chunks[chunk].by_token[lane() / kChunk][lane() / 4 % 4].at[lane() % 4] =
        lane() < kChunk ? share : share * sum;
    __syncwarp();
  }
};

template <class Config>
struct ByColumn {
  static constexpr bool kUnrolls = false;  // it has no registers to spare
  const Call<Config>& call;
  const Job<Config>& job;
  const int slab;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  Patch<Config> gradient{job, slab, call.grad_rho}, derivative;  // A and A'
  RowReader<Config, Job<Config>, 2> reader{job, shared.staging, call.sweep.value,
                                           call.grad_context};
  PartWriter<Config, Job<Config>> part{job, call.parts, slab};
  float row_slopes[4] = {};

  DEVICE void step(int chunk) {
    auto& operands = shared.chunks[chunk];
    const auto [value, grad] = reader.take(chunk);
    const auto& row_readers = common::leading_limbs<Config::kRowLimbs>(operands.readers);
    Accumulator sums[2] = {};
    Accumulator found[2];
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      const auto state = gradient.operand(a);
      found[a] = product(state, value);
      read_rows<Config::kRowLimbs>(sums, row_readers.load_transposed_left(a), state);
    }
    operands.findings.store(job.warp, found);
    const auto transposed_grad = grad.transposed();
    const auto scores = operands.scores.of_lane[lane()];
#pragma unroll
    for (int b = 0; b < 2; ++b) sums[b] = product(scores, transposed_grad.block[b], sums[b]);
    part.put(chunk, sums);

    const auto transposed_value = value.transposed();
    const common::Quad decay = operands.decay.of_rows(),
                       decay_slope = operands.decay_slope.of_rows();
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      // q A' v, summed over the chunk first, needs no operand made of A'.
      const auto readers = operands.readers.load(a);
#pragma unroll
      for (int b = 0; b < 2; ++b) add_slopes(a, b, product(readers, transposed_value.block[b]));
      derivative.advance(a, decay, operands.key_slopes, transposed_grad);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int b = i / 8, e = i % 8;
        derivative.at[a][b].value[e] +=
            decay_slope.at[2 * a + row_slot(e)] * gradient.at[a][b].value[e];
      }
      gradient.advance(a, decay, operands.keys, transposed_grad);
    }
  }

  DEVICE void finish(const Job<Config>& job) {
    gradient.store(job, slab, call.rho_gradient);
    const Patch<Config> rho(job, slab, call.sweep.rho);
#pragma unroll
    for (int i = 0; i < 4; ++i) add_slopes(i / 2, i % 2, rho.at[i / 2][i % 2]);
    const u32 first = anew(first_column(job));
    shared.slopes[first / 32][first % 32 + lane() / 4] = common::sum_lanes_scattered<4>(row_slopes);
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
