// One token of the layer (epilogue.cuh has its formulas), as in decoding. The time goes into moving
// the weights and the state, each once. All arithmetic is float32.
//
//     recall       X and Q; parts of a = Q rho; rho += Q (x) x
//     token_norm   LN(a)
//     update       Y; parts of z = Y U
//     token_norm   the output
//
// In `recall` and `update`, a block owns 128 neurons of one head for Config::kRows batch rows. It
// first projects the rows onto those neurons, and then sums over them, which leaves one part of the
// result for token_norm.cuh. Each sum is shared out among the warps, and ends at a block barrier.
#pragma once

#include "bdh/epilogue.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared.cuh"

namespace bdh::token {

using common::ceil_div;
using common::lane;

constexpr int kWarps = 8, kThreads = 32 * kWarps, kNeurons = 4 * 32;
// In a sum over the neurons, a group of threads has a quad of columns each, and every fourth
// neuron.
constexpr int kGroups = 4, kGroupThreads = kThreads / kGroups;
constexpr int kPrefetchedNeurons = 32;  // of the state

template <class Config>
struct Shared {
  Quad sums[Config::kRows][kThreads];
  float inputs[Config::kRows][ceil_div(Config::kWidth, 4) * 4];
  float neurons[Config::kRows][kNeurons];
};

// With Config::kVectorized, the rows of the weights and of the states are dense, aligned vectors.
template <class Config>
struct Call {
  View<const typename Config::Input, 3> inputs;     // x or LN(a): [batch, head, column]
  View<const typename Config::Encoder, 3> encoder;  // Ex or Ey: [head, column, neuron]
  View<float, 3> fired;                             // X: [batch, head, neuron], in whole blocks
  View<float, 4> parts;                             // [batch, head, block, column]
  int batch, neurons;
};

struct State {
  View<const float, 4> before;  // [batch, head, neuron, column]; null for zeros
  View<float, 4> after;         // null when unwanted
  Rope rope;
};

template <class Config>
struct Decoder {
  View<const typename Config::Decoder, 3> weight;  // [head, neuron, column]
  Dropout dropout;
};

template <class Config>
struct Block {
  static constexpr int kRows = Config::kRows, kWidth = Config::kWidth;

  const Call<Config>& call;
  Shared<Config>& shared = ptx::shared_memory<Shared<Config>>();
  // Blocks with the same weights are neighbours, and so share them in L2.
  const u32 row_blocks = ceil_div(call.batch, kRows),
            head_blocks = ceil_div(call.neurons, kNeurons);
  const int first_row = blockIdx.x % row_blocks * kRows, rows = min(kRows, call.batch - first_row);
  const int part = blockIdx.x / row_blocks % head_blocks,
            head = blockIdx.x / row_blocks / head_blocks;
  const int first_neuron = part * kNeurons, neurons = min(+kNeurons, call.neurons - first_neuron);

  // The first `count` elements of so many rows.
  template <class Element>
  DEVICE static void prefetch(View<Element, 2> matrix, int rows, int first, int count) {
    if constexpr (Config::kVectorized) {
      for (int r = threadIdx.x; r < rows; r += kThreads)
        ptx::prefetch_to_l2(matrix[r].data + first, count * sizeof(Element));
    }
  }

  DEVICE void prefetch_encoder() const {
    prefetch(call.encoder[head], kWidth, first_neuron, neurons);
  }

  // Calls use(n, quad) for the quads at column `first` of every kStep-th row from `n` on. A thread
  // has 32 registers of loads under way, and starts them all before it stores anything.
  template <int kStep, class Element, class Use>
  DEVICE static void each_quad(View<const Element, 2> matrix, int n, int rows, int first, int size,
                               Use use) {
    using Stored = common::Packed<Element, 4>;
    constexpr int kDepth = Config::kVectorized ? 128 / sizeof(Stored) : 4;
#pragma unroll 1
    for (; n < rows; n += kDepth * kStep) {
      Stored quads[kDepth] = {};
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (matrix.data && n + i * kStep < rows)
          quads[i] = Stored::template load<Config::kVectorized>(matrix[n + i * kStep], first, size);
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (n + i * kStep < rows)
          use(n + i * kStep, Quad{quads[i][0], quads[i][1], quads[i][2], quads[i][3]});
      }
    }
  }

  // Sets shared.neurons to activate(batch row, first neuron, quad of inputs * encoder).
  template <class Activate>
  DEVICE void project(Activate activate) const {
    constexpr int kPadded = sizeof(shared.inputs[0]) / sizeof(float);
    for (int i = threadIdx.x; i < kRows * kPadded; i += kThreads) {
      const int r = i / kPadded, column = i % kPadded;
      shared.inputs[r][column] =
          call.inputs[first_row + min(r, rows - 1)][head].load_padded(column, kWidth);
    }
    __syncthreads();
    const int warp = common::warp(), first = first_neuron + 4 * lane();
    Quad sums[kRows] = {};
    each_quad<kWarps>(call.encoder[head], warp, kWidth, first, call.neurons,
                      [&](int column, const Quad& weights) {
#pragma unroll
                        for (int r = 0; r < kRows; ++r)
                          add_scaled(sums[r], shared.inputs[r][column], weights);
                      });
    share(sums);
    if (warp < rows)
      (Quad&)shared.neurons[warp][4 * lane()] = activate(first_row + warp, first, total<32>(warp));
    __syncthreads();
  }

  // add(sums, first neuron, first column) must add the thread's share for each row.
  template <class Add>
  DEVICE void sum_over_neurons(Add add) const {
    const int group = threadIdx.x / kGroupThreads;
#pragma unroll 1
    for (int left = 0; left < kWidth; left += 4 * kGroupThreads) {
      const int first = left + threadIdx.x % kGroupThreads * 4;
      Quad sums[kRows] = {};
      if (first < kWidth) add(sums, group, first);
      share(sums);
      if (group < rows && first < kWidth)
        (Quad&)call.parts[first_row + group][head][part][first] = total<kGroupThreads>(group);
      if (kWidth > 4 * kGroupThreads) __syncthreads();
    }
  }

 private:
  DEVICE void share(const Quad (&sums)[kRows]) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) shared.sums[r][threadIdx.x] = sums[r];
    __syncthreads();
  }

  // Over the threads whose indices differ by multiples of kDistance.
  template <int kDistance>
  DEVICE Quad total(int r) const {
    Quad sum = {};
#pragma unroll
    for (int i = 0; i < kThreads; i += kDistance)
      add_scaled(sum, 1.f, shared.sums[r][i + threadIdx.x % kDistance]);
    return sum;
  }
};

template <class Config>
DEVICE void recall(const Call<Config>& call, const State& state) {
  static_assert(Config::kRows <= kGroups);
  const Block<Config> block{call};
  const auto own = [&](auto states, int r) {
    const auto rows = states[block.first_row + r][block.head].from(block.first_neuron);
    return states.data ? rows : decltype(rows){};
  };
  block.prefetch_encoder();
  if (state.before.data)
    block.prefetch(own(state.before, 0), min(+kPrefetchedNeurons, block.neurons), 0,
                   Config::kWidth);
  const int pair = block.first_neuron / 2 + 2 * lane();
  u64 frequencies[2] = {};
  if (common::warp() < block.rows)
    frequencies[0] = state.rope.frequency(pair), frequencies[1] = state.rope.frequency(pair + 1);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const i64 position = state.rope.positions[block.first_row + min(common::warp(), block.rows - 1)];
  block.project([&](int row, int first, const Quad& sums) {
    Quads<float> x = {sums};
    Encode::Function({}, 0)(position, {frequencies[0], frequencies[1]}, x);
    (Quad&)call.fired[row][block.head][first] = x.c;
    return x.twin;
  });
  block.sum_over_neurons([&](Quad(&sums)[Config::kRows], int neuron, int first) {
#pragma unroll
    for (int r = 0; r < Config::kRows; ++r) {
      if (r >= block.rows) break;
      const Quad x = (const Quad&)block.shared.inputs[r][first];
      const View<float, 2> after = own(state.after, r);
      block.template each_quad<kGroups>(own(state.before, r), neuron, block.neurons, first,
                                        Config::kWidth, [&](int n, const Quad& rho) {
                                          const float query = block.shared.neurons[r][n];
                                          Quad next = rho;
                                          add_scaled(sums[r], query, rho);
                                          add_scaled(next, query, x);
                                          if (after.data)
                                            common::store_quad(
                                                common::quads_of<Config::kVectorized>(after[n]),
                                                first, Config::kWidth, next);
                                        });
    }
  });
}

template <class Config>
DEVICE void update(const Call<Config>& call, const Decoder<Config>& decoder) {
  const Block<Config> block{call};
  const auto weight = decoder.weight[block.head].from(block.first_neuron);
  block.prefetch_encoder();
  block.prefetch(weight, block.neurons, 0, Config::kWidth);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const int row = block.first_row + min(common::warp(), block.rows - 1);
  const Quad fired = (const Quad&)call.fired[row][block.head][block.first_neuron + 4 * lane()];
  const Gate<true>::Function gate = {Mask(decoder.dropout, block.head)};
  block.project([&](int, int first, const Quad& sums) {
    Quads<float> x = {sums, {}, fired};
    gate(row, first, x);
    return x.c;
  });
  block.sum_over_neurons([&](Quad(&sums)[Config::kRows], int neuron, int first) {
    block.template each_quad<kGroups>(weight, neuron, block.neurons, first, Config::kWidth,
                                      [&](int n, const Quad& weights) {
#pragma unroll
                                        for (int r = 0; r < Config::kRows; ++r)
                                          add_scaled(sums[r], block.shared.neurons[r][n], weights);
                                      });
  });
}

}  // namespace bdh::token
