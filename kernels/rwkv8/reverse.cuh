// The second half of RWKV-8's backward pass, from the last token to the first. Let G, A and a be
// the gradients of the context, rho and rho_norm, s = sum(q) + eps, r = q / s / (rho_norm + eps),
// and p the result of recall.cuh. Then for each token:
//
//     dq = (p - q.p / s) / s + A v + a           A = d A + r (x) G
//     dv = A^T q                                 a = d a - r p
//
// The decay's gradient is the sum of A * rho + a * rho_norm over the tokens. To avoid keeping the
// history of rho, the sweep also carries A' = d A' + A, the derivative of A by d. The sum of
// A * rho then equals the sum of q A' v, plus the last A' times the initial rho.
//
// combine.cuh adds up the blocks' parts of dv and of the decay's gradient. sweep.cuh describes the
// roles, the barriers and the precision.
#pragma once

#include "rwkv8/pairs.cuh"
#include "rwkv8/patch.cuh"
#include "rwkv8/query_io.cuh"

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
  // Set if an earlier launch has handled other columns. The results without a column axis then hold
  // its share, and this launch adds to them.
  int adds;
  int summands;  // how many slabs' Recalled::sums add up to a token's sums
};

// This many slabs' `sums` are loaded a round ahead. They stay in separate registers, because adding
// them at once would wait for the loads.
constexpr int kPrefetchedSums = 4;

template <class Config>
using Job = rwkv8::Job<Config, true>;

template <class Config>
struct Shared {
  struct Chunk {
    common::SharedBlocks<Config::kLimbs> keys, key_derivatives, readers;
    Scores<Config::kRowLimbs> scores;
    ColumnReads<Config::kPatches, 2> column_reads;
    Agreements agreements;
    SharedSteps powers;
    ChannelValues decay, decay_derivative;
    common::Quad by_token[2][kChunk / 4];  // each token's 1 / s, then its q.p / s
  };
  Chunks<Config, Chunk> chunks;
  ChunkScan<Config::kChunks> grad_norms;
  Staging<Config, 2> staging;
  QueryStaging<Config> queries;
  ChannelValues decay_grads[kThreads<Config> / 32];

  // Every warp writes its share of the decay's gradient to `decay_grads`, and then calls this.
  DEVICE float sum_decay_grads() {
    ptx::sync_threads<3, kThreads<Config>>();
    float total = 0.f;
#pragma unroll
    for (ChannelValues& each : decay_grads) total += each[lane()];
    return total;
  }
};

template <class Config>
class ChannelWarp {
  const Call<Config>& call;
  const Job<Config>& job;
  const int slab;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  const Channel<Job<Config>> channel{job, slab};
  QueryReader<Config, Job<Config>> query{channel, shared.queries};
  const ChannelAccessor<Job<Config>, typename Config::Element> dq_out{channel, call.query_gradient};
  const Recalled* const head_recalled = job.head_entries(call.recalled, call.sweep.slabs);
  const Agreements* const agreements = job.head_entries(call.agreements, 1);
  float carried_a = channel.load_state(call.grad_rho_norm), decay_grad = 0.f;

  // The inputs of the next chunk to be prepared, loaded a round ahead.
  common::Quad next_p[kChunk / 4], next_agreements[2];
  float next_norm, next_sums[kPrefetchedSums];

 public:
  struct Prepared {
    float a;  // the gradient of rho_norm before the chunk
  };

  DEVICE ChannelWarp(const Call<Config>& call, const Job<Config>& job, int slab)
      : call(call), job(job), slab(slab) {
    // The warp's index is read again. With job.warp, the compiler would keep the first chunk's
    // token indices in registers.
    if (job.chunks > 0) fetch(common::warp());
  }

  DEVICE Prepared prepare(int chunk) {
    auto& own = shared.chunks[chunk];
    Steps q, r, dq, rp, norms, keys, key_derivatives;
    query.take(chunk, q);
#pragma unroll
    for (int i = 0; i < 2; ++i) own.agreements.at[32 * i + lane()] = next_agreements[i];
    finish_token_sums(chunk);
    float norm = next_norm;
    channel.to_end(0, [&](int i, Dual power) {
      const int token = kChunk - 1 - i;
      const common::Quad inverse_sums = own.by_token[0][token / 4],
                         means = own.by_token[1][token / 4];
      const float p = next_p[token / 4].at[token % 4], inverse_sum = inverse_sums.at[token % 4];
      dq[i] = (p - means.at[token % 4]) * inverse_sum;
      r[i] = __fdividef(q[i] * inverse_sum, norm + kEpsilon);
      rp[i] = r[i] * p;
      norms[i] = norm;
      norm = fmaf(norm, channel.decay, q[i]);
      keys[i] = r[i] * power.value;
      key_derivatives[i] = r[i] * power.derivative;
    });
    own.keys.write(keys);
    own.key_derivatives.write(key_derivatives);

    // Like A, a is the sum of two parts: what this chunk has added so far, and the decayed a from
    // before the chunk.
    Steps powers, readers, reader_derivatives;
    float added = 0.f, decayed_norms = 0.f;
    const Dual decay = channel.from_start(job.padding(chunk), [&](int i, Dual power) {
      powers[i] = power.value;
      readers[i] = q[i] * power.value;
      reader_derivatives[i] = q[i] * power.derivative;
      dq[i] += added;
      decay_grad = fmaf(added, norms[i], decay_grad);
      decayed_norms = fmaf(power.value, norms[i], decayed_norms);
      added = fmaf(added, channel.decay, -rp[i]);
    });
    own.powers.store(powers);
    own.readers.write(readers);
    own.decay[lane()] = decay.value;
    own.decay_derivative[lane()] = decay.derivative;
    const float a = shared.grad_norms.scan(job.warp, decay.value, added, carried_a);
    decay_grad = fmaf(a, decayed_norms, decay_grad);

    fetch(chunk + Config::kChunks);
    own.scores.compute(q, r, channel.decay);
    // These and dq wait in shared memory for `conclude`, since registers cannot hold two rounds.
    own.scores.spare[0].store(reader_derivatives);
    const auto agreement = [&](int i, int n) { return own.agreements.at[4 * i + n]; };
    read_earlier_steps(r, channel.decay, agreement, [&](int i, Dual earlier) {
      dq[i] += earlier.value;
      decay_grad = fmaf(q[i], earlier.derivative, decay_grad);
    });
    own.scores.spare[1].store(dq);
    return {a};
  }

  // Adds the terms that come from the A and a before the chunk, and stores dq.
  DEVICE void conclude(int chunk, Prepared before) {
    auto& own = shared.chunks[chunk];
    Steps reads, powers, reader_derivatives, dq;
    own.column_reads.load(reads);
    own.powers.load(powers);
    own.scores.spare[0].load(reader_derivatives);
    own.scores.spare[1].load(dq);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      dq[i] = fmaf(powers[i], reads[i] + before.a, dq[i]);
      decay_grad = fmaf(reader_derivatives[i], reads[i], decay_grad);
    }
    if (call.adds) {
      Steps earlier;
      dq_out.take(chunk, dq_out.fetch(chunk), earlier);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) dq[i] += earlier[i];
    }
    dq_out.store(chunk, dq);
  }

  DEVICE void finish(const Job<Config>& job) {
    shared.decay_grads[Config::kPatches + job.warp][lane()] = decay_grad;
    const float total = shared.sum_decay_grads();
    const auto deliver = [&](View<float, 3> array, float x) {
      if (job.warp > 0 || !channel.inside || !array.data) return;
      float& target = job.head_slice(array)[channel.index];
      target = call.adds ? target + x : x;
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
      next_agreements[i] = agreements[forward_index(chunk)].at[32 * i + lane()];
#pragma unroll
    for (int each = 0; each < kPrefetchedSums; ++each) {
      const u32 bits = ptx::load_bits_if(each < call.summands, recalled[each].sums[lane()]);
      next_sums[each] = __uint_as_float(bits);
    }
  }

  // Returns the chunk's index in the forward order. A chunk past the end has q = 0, so any finite
  // inputs will do for it, and it gets those of chunk 0.
  DEVICE int forward_index(int chunk) const { return max(job.chunks - 1 - chunk, 0); }

  DEVICE const Recalled* recalled_for(int chunk) const {
    return head_recalled + i64(forward_index(chunk)) * call.sweep.slabs;
  }

  // Adds up the slabs' sums of q and q p, and fills `by_token`.
  DEVICE void finish_token_sums(int chunk) {
    float sum = 0.f;
#pragma unroll
    for (const float each : next_sums) sum += each;
#pragma unroll 4
    for (int each = kPrefetchedSums; each < call.summands; ++each) {
      sum += recalled_for(chunk)[each].sums[lane()];
    }
    const float inverse_sum =
        __fdividef(1.f, __shfl_sync(common::kAllLanes, sum, lane() % kChunk) + kEpsilon);
    shared.chunks[chunk].by_token[lane() / kChunk][lane() / 4 % 4].at[lane() % 4] =
        lane() < kChunk ? inverse_sum : inverse_sum * sum;
    __syncwarp();
  }
};

template <class Config>
struct ColumnWarp {
  static constexpr bool kUnrolls = false;  // there are no registers to spare for unrolling
  const Call<Config>& call;
  const Job<Config>& job;
  const int slab;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  Patch<Config> grad_state{job, slab, call.grad_rho}, derivative;  // A and A'
  RowReader<Config, Job<Config>, 2> reader{job, shared.staging, call.sweep.value,
                                           call.grad_context};
  PartWriter<Config, Job<Config>> part{job, call.parts, slab};
  float row_decay_grads[4] = {};

  DEVICE void step(int chunk) {
    auto& operands = shared.chunks[chunk];
    const auto [value, grad] = reader.take(chunk);
    const auto& row_readers = common::leading_limbs<Config::kRowLimbs>(operands.readers);
    Accumulator sums[2] = {};
    Accumulator reads[2];
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      const auto state = grad_state.operand(a);
      reads[a] = product(state, value);
      read_rows<Config::kRowLimbs>(sums, row_readers.load_transposed_left(a), state);
    }
    operands.column_reads.store(job.warp, reads);
    const auto transposed_grad = grad.transposed();
    const auto scores = operands.scores.of_lane[lane()];
#pragma unroll
    for (int b = 0; b < 2; ++b) sums[b] = product(scores, transposed_grad.block[b], sums[b]);
    part.put(chunk, sums);

    const auto transposed_value = value.transposed();
    const common::Quad decay = operands.decay.of_rows(),
                       decay_derivative = operands.decay_derivative.of_rows();
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      // Summing q (x) v over the chunk first gives q A' v without splitting A' into an operand.
      const auto readers = operands.readers.load(a);
#pragma unroll
      for (int b = 0; b < 2; ++b) add_decay_grad(a, b, product(readers, transposed_value.block[b]));
      derivative.advance(a, decay, operands.key_derivatives, transposed_grad);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int b = i / 8, e = i % 8;
        derivative.at[a][b].value[e] +=
            decay_derivative.at[2 * a + row_slot(e)] * grad_state.at[a][b].value[e];
      }
      grad_state.advance(a, decay, operands.keys, transposed_grad);
    }
  }

  DEVICE void finish(const Job<Config>& job) {
    grad_state.store(job, slab, call.rho_gradient);
    const Patch<Config> rho(job, slab, call.sweep.rho);
#pragma unroll
    for (int i = 0; i < 4; ++i) add_decay_grad(i / 2, i % 2, rho.at[i / 2][i % 2]);
    const u32 first = opaque(first_column(job));
    shared.decay_grads[first / 32][first % 32 + lane() / 4] =
        common::sum_lanes_scattered<4>(row_decay_grads);
    shared.sum_decay_grads();
  }

  // Adds the row sums of A' * factor, for block (a, b) of the patch.
  DEVICE void add_decay_grad(int a, int b, const Accumulator& factor) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      row_decay_grads[2 * a + row_slot(e)] += derivative.at[a][b].value[e] * factor.value[e];
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call) {
  run_roles<ChannelWarp<Config>, ColumnWarp<Config>, Config, true>(call);
}

}  // namespace rwkv8::reverse
