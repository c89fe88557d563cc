// Carries the state from chunk to chunk and writes the output. prepared.cuh has the formulas.
//
// A block owns a slab of one head's value columns, and a warp 16 of them. The warp holds S
// transposed, so that each result of the serial chain is the next product's left operand:
//
//     S^T K^T  ->  Delta^T = (V^T - S^T K^T e^c) M^T  ->  S^T += Delta^T e^(c_last - c) K
//
// The same registers serve as right operands in O = e^c Q S + P Delta, so O comes out with a row
// for each token. A warp's columns are permuted so that each lane holds four consecutive channels
// of V and O.
//
// There are no warp roles: every thread also issues cp.async copies, kStages - 1 chunks ahead. All
// meet at one barrier a chunk, which says both that this chunk's stage is full and that the
// previous chunk's is empty.
#pragma once

#include "gdn/sm80/prepared.cuh"
#include "ptx/async_copy.cuh"

namespace gdn::sm80::scan {

template <class Config>
constexpr int kThreads = 32 * Config::kWarps;
template <class Config>
constexpr int kKeyBlocks = ceil_div(Config::kKeySize, 16);

template <class Config>
using Job = gdn::Job<Config, 16 * Config::kWarps>;

// Rows are padded so that those which are read together lie in different banks.
template <class Config>
struct Stage {
  static constexpr int kKeyVectors = 2 * kKeyBlocks<Config>, kValueVectors = 2 * Config::kWarps;
  Vector k[kChunk][kKeyVectors + 1], q[kChunk][kKeyVectors + 1];
  Vector v[kChunk][kValueVectors | 2];
  PreparedChunk prepared;
};

template <class Config>
struct Shared {
  Stage<Config> stages[Config::kStages];
};

// Each start() issues the next chunk's copies. Tokens and channels past the end become zeros.
template <class Config>
class Copier {
  using Element = const typename Config::Element;

  const Job<Config>& job;
  Element *k, *q, *v;
  const Vector* prepared;
  int tokens_left = job.length;

 public:
  DEVICE Copier(const Job<Config>& job, const PreparedChunks& chunks)
      : job(job),
        k(thread_source(job.k())),
        q(thread_source(job.q())),
        v(thread_source(job.v()) + job.first_column) {
    const i64 first_index = chunks.chunk_index.first_of(job.call, job.sequence);
    prepared =
        (const Vector*)(chunks.data + first_index * job.call.value_heads + job.head) + threadIdx.x;
  }

  DEVICE void start(Stage<Config>& stage) {
    constexpr int kKeyVectors = Stage<Config>::kKeyVectors,
                  kVectors = sizeof(PreparedChunk) / sizeof(Vector);
    copy_rows<kKeyVectors>(stage.k, k, job.call.k.stride[1], Config::kKeySize);
    copy_rows<kKeyVectors>(stage.q, q, job.call.q.stride[1], Config::kKeySize);
    copy_rows<Stage<Config>::kValueVectors>(stage.v, v, job.call.v.stride[1],
                                            Config::kValueSize - job.first_column);
#pragma unroll
    for (int first = 0; first < kVectors; first += kThreads<Config>) {
      const int p = first + threadIdx.x;
      if (p < kVectors)
        ptx::start_copy((Vector*)&stage.prepared + p, prepared + first, tokens_left > 0);
    }
    ptx::commit_copies();
    ptx::walk(prepared, i64(sizeof(PreparedChunk)) * job.call.value_heads);
    tokens_left -= kChunk;
  }

 private:
  // The thread's first source address. Each group of eight lanes copies 128 bytes of a row.
  DEVICE static Element* thread_source(View<Element, 2> rows) {
    return rows[threadIdx.x / 8].data + threadIdx.x % 8 * 8;
  }

  template <int kVectors, class Rows>
  DEVICE void copy_rows(Rows& target, Element*& source, i64 stride, int size) const {
    constexpr int kRowsAtOnce = kThreads<Config> / 8;
#pragma unroll
    for (int top = 0; top < kChunk; top += kRowsAtOnce) {
#pragma unroll
      for (int left = 0; left < kVectors; left += 8) {
        const int t = top + threadIdx.x / 8, p = left + threadIdx.x % 8;
        if (t < kChunk && p < kVectors) {
          ptx::start_copy(&target[t][p], source + 8 * left, t < tokens_left && 8 * p < size);
        }
      }
      ptx::walk(source, min(+kRowsAtOnce, kChunk - top) * stride);
    }
  }
};

template <class Config>
class Scan {
  using Element = typename Config::Element;
  static constexpr int kBlocks = kKeyBlocks<Config>;
  static constexpr bool kGains = kHasGains<Config>;

  const Job<Config>& job;
  const int warp = common::warp();
  Accumulator state[kBlocks] = {};
  View<typename Config::Output, 1> out = job.out()[lane() / 4];  // the lane's next row
  float* const output_scales;
  Gains gains;

 public:
  DEVICE Scan(const Job<Config>& job, float* output_scales)
      : job(job), output_scales(output_scales) {
    each_element(states_in(job.call, job.sequence),
                 [](float stored, float& held) { held = stored; });
    if constexpr (kGains) scale_state(gains.state = gain_for(common::largest(state)));
  }

  DEVICE void step(int chunk, const Stage<Config>& stage) {
    const PreparedChunk& prepared = stage.prepared;
    Accumulator recalled[2] = {}, output[2] = {};
    Operand rounded_state[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const Operand rounded = rounded_state[i] = round_block<Element>(state[i]);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const Operand keys = ptx::load_matrices(row_of(stage.k, j, i));
        const Operand queries = ptx::load_matrices(row_of(stage.q, j, i));
        recalled[j] = ptx::mma<Element>(rounded, swap_corners(keys), recalled[j]);
        output[j] = ptx::mma<Element>(queries, swap_corners(rounded), output[j]);
      }
      if constexpr (!kGains) state[i] = scaled(state[i], prepared.chunk_decay);
    }
    Operand all_values[2];
    if constexpr (kGains) {
      all_values[0] = transposed_values(stage, 0), all_values[1] = transposed_values(stage, 1);
      choose_gains(chunk, prepared, gains.measure(rounded_state), common::largest(all_values));
      scale_state(gains.decay_to_next_state(prepared.chunk_decay));
    }

    Accumulator delta[2] = {};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const Operand values = kGains ? gains.to_errors(all_values[j]) : transposed_values(stage, j);
      common::ColumnValues factor = prepared.key_from_start.for_block(j);
      if constexpr (kGains) factor = scaled(factor, gains.state_to_errors());
      // Subtract before rounding, because v and what the state recalls may nearly cancel.
      const Operand residual = round_block<Element>(make_block([&](int e) {
        return common::widen_element<Element>(values, e) - factor(e) * recalled[j].value[e];
      }));
#pragma unroll
      for (int i = j; i < 2; ++i) {
        delta[i] = ptx::mma<Element>(residual, swap_corners(prepared.m.load(i, j)), delta[i]);
      }
      output[j] = make_block([&](int e) {
        const float query = prepared.query_from_start[16 * j + common::fragment_row(e)];
        return output[j].value[e] * (kGains ? query * gains.state_to_errors() : query);
      });
    }

#pragma unroll
    for (int j = 0; j < 2; ++j) {
      common::ColumnValues factor = prepared.key_to_end.for_block(j);
      if constexpr (kGains) factor = scaled(factor, gains.errors_to_next_state());
      const Operand written = round_block<Element>(scale_columns(delta[j], factor));
      const Operand right = swap_corners(round_block<Element>(delta[j]));
#pragma unroll
      for (int i = j; i < 2; ++i) {
        output[i] = ptx::mma<Element>(prepared.p.load(i, j), right, output[i]);
      }
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const Operand keys = ptx::load_matrices_transposed(row_of(stage.k, j, i));
        state[i] = ptx::mma<Element>(written, keys, state[i]);
      }
    }
    store_output(chunk, output);
    if constexpr (kGains) gains.state = gains.next_state;
  }

  DEVICE void store_state() {
    if constexpr (kGains) scale_state(inverse_of_power(gains.state));
    each_element(states_out(job.call, job.sequence),
                 [](float& stored, float held) { stored = held; });
  }

 private:
  DEVICE void scale_state(float factor) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) state[i] = scaled(state[i], factor);
  }

  DEVICE void choose_gains(int chunk, const PreparedChunk& prepared, float largest_state,
                           float largest_value) {
    gains.next_state = gain_for(prepared.next_state_bound(largest_state, largest_value));
    gains.choose_errors<Config>(prepared.recall_bound * largest_state, largest_value);
    if constexpr (Config::kScaledOutput) {
      const i64 row = i64(chunk) * job.call.value_heads + job.head;
      const int column = job.first_column + 16 * warp;
      if (lane() == 0 && job.has_column(column)) {
        output_scales[row * ceil_div(Config::kValueSize, 16) + column / 16] =
            inverse_of_power(gains.errors);
      }
    }
  }

  DEVICE float output_factor() const {
    if constexpr (!kGains) return job.call.scale;
    return job.call.scale * (1.f / kPGain<Config>)*gains.errors_to_output<Config>();
  }

  // The row address that this lane gives ldmatrix for the block at token 16 j and channel 16 i.
  template <class Rows>
  DEVICE static const Vector* row_of(const Rows& rows, int j, int i) {
    return &rows[16 * j + lane() % 16][2 * i + lane() / 16];
  }

  DEVICE Operand transposed_values(const Stage<Config>& stage, int j) const {
    const auto quad = [&](int t) {
      return ((const common::Vector<u32, 2>*)stage.v[16 * j + t])[4 * warp + lane() % 4];
    };
    const auto upper = quad(lane() / 4), lower = quad(lane() / 4 + 8);
    return ptx::transpose_matrices({upper.at[0], upper.at[1], lower.at[0], lower.at[1]});
  }

  DEVICE void store_output(int chunk, const Accumulator (&output)[2]) {
    const int first = job.first_column + 16 * warp + lane() % 4 * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int t = chunk * kChunk + 8 * i + lane() / 4;
      const float *x = output[i / 2].value + i % 2 * 2, scale = output_factor();
      const common::Quad quad = {x[0] * scale, x[1] * scale, x[4] * scale, x[5] * scale};
      if (t < job.length && job.has_column(first)) {
        common::store_rounded(common::quads_of<Config::kVectorizedOutput>(out), first,
                              Config::kValueSize, quad);
      }
      ptx::walk(out.data, 8 * job.call.out.stride[1]);
    }
  }

  // Calls visit(stored, held) for the thread's elements of the state. The rows of S^T follow the
  // same permutation of the value columns as store_output and transposed_values.
  template <class States, class Visit>
  DEVICE void each_element(const States& states, Visit visit) {
    if (!states.data) return;
    const int column = job.first_column + 16 * warp + lane() / 8 * 4 + lane() / 4 % 2;
    auto row = states[job.sequence][job.head][common::fragment_column(0)];
    row.data = &row[column];
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      const int j = i / 4, e = i % 2 + i % 4 / 2 * 4;
      const bool inside =
          16 * j + 15 < Config::kKeySize || 16 * j + common::fragment_column(e) < Config::kKeySize;
#pragma unroll
      for (int r = 0; r < 4; r += 2) {
        if (inside && job.has_column(column + r)) visit(row[r], state[j].value[e + r]);
      }
      ptx::walk(row.data, (i % 2 ? 7 : 1) * states.stride[2]);
    }
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call, const PreparedChunks& chunks) {
  constexpr int kAhead = Config::kStages - 1;
  auto& stages = ptx::shared_memory<Shared<Config>>().stages;
  const Job<Config> job(call);
  Scan<Config> scan(job, chunks.output_scales);
  Copier<Config> copier(job, chunks);
#pragma unroll 1
  for (int chunk = 0; chunk < kAhead; ++chunk) copier.start(stages[chunk]);
  for (int chunk = 0, full = 0, empty = kAhead; chunk * kChunk < job.length; ++chunk) {
    ptx::wait_copies<kAhead - 1>();
    __syncthreads();
    copier.start(stages[empty]);
    scan.step(chunk, stages[full]);
    empty = full;
    full = full == kAhead ? 0 : full + 1;
  }
  ptx::wait_copies<0>();
  scan.store_state();
}

}  // namespace gdn::sm80::scan
