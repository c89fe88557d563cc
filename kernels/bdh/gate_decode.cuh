// All that follows the attention, in one kernel, so that Y never leaves the registers (9.0):
//
//     Y = dropout(X * relu(LN(a) Ey))       z = sum over heads of Y U       out = LN(x + LN(z))
//
// The parameters are those of matmul/product.cuh for X U, in bfloat16, with D up to 256. A block
// owns 128 tokens of z at a time, and a step is 64 neurons of one head. The gate's sums for a step
// become Y, rounded to bfloat16, which is then the left operand of the step's product with U.
//
// Each warp normalises its own rows: those of a into shared memory, before a head's first step, and
// those of z once it has stored them, as a row epilogue (matmul/rows.cuh).
//
// The roles are those of matmul/tiled_wgmma.cuh. One warpgroup multiplies while the other computes
// its Y. Each of the two rings is filled by the producer and released by every consumer warp.
#pragma once

#include "bdh/epilogue.cuh"
#include "bdh/layer_norm.cuh"
#include "common/ring.cuh"
#include "common/tile.cuh"
#include "matmul/tensor_map.cuh"
#include "ptx/barrier.cuh"
#include "ptx/registers.cuh"
#include "ptx/schedule.cuh"

namespace bdh::gate_decode {

using common::Accumulator;
using common::lane;
using common::Operand;
using common::Tile;

constexpr int kConsumerWarps = 8, kThreads = 32 * kConsumerWarps + 128;
// A block's columns. Those from D on, which is Config::kWidth, hold zeros.
constexpr int kPaddedWidth = 256, kWidthTiles = kPaddedWidth / 64;
constexpr int kRowsAtOnce = 4;  // that a warp normalises, so that their latencies overlap

template <class Config>
using Tokens = matmul::Tile<Config, 64>;

struct Context {
  common::View<const BFloat16, 4> a;  // [batch, head, token, column]
  int tokens;

  // The product numbers its rows through all of the batch.
  DEVICE auto row(int head, u32 r) const { return a.head(head)[r / tokens][r % tokens]; }
};

struct Shared {
  Tile normalized[2][kWidthTiles];  // of each warpgroup's tokens; it stays for all steps of a head
  struct GateStage {
    Tile encoder_v[kWidthTiles], fired[2];
  } gate[2];
  Tile decoder[2][kWidthTiles];
  common::Handover<2, kConsumerWarps> gate_ring, decoder_ring;
};

// Walks a tile's steps without dividing.
template <class Config>
struct Step {
  const int neurons;
  int left;  // the steps from this one on
  int head, neuron;
  bool starts_head = true;

  DEVICE explicit Step(const Tokens<Config>& tokens)
      : neurons(tokens.call.terms),
        left(tokens.steps),
        head(tokens.addend(0)),
        neuron(tokens.term(0)) {}

  DEVICE void advance() {
    starts_head = neuron + 64 >= neurons;
    head += starts_head, neuron = starts_head ? 0 : neuron + 64, --left;
  }
};

template <class Config>
DEVICE void produce(const matmul::Call<Config>& call, Shared& shared, const ptx::TensorMap& fired,
                    const ptx::TensorMap& decoder, const ptx::TensorMap& encoder_v) {
  matmul::start_loading(fired, decoder);
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Tokens<Config> tokens(call, index);
    for (Step step(tokens); step.left > 0; step.advance(), ++count) {
      const int head = step.head, neuron = step.neuron;
      auto& gate = shared.gate[count % 2];
      ptx::Mbarrier& gate_full = shared.gate_ring.start_filling(count, sizeof(gate));
      ptx::load_box(gate.encoder_v, encoder_v, {{neuron, 0, head}}, gate_full);
      ptx::load_box(gate.fired, fired, {{neuron, tokens.row, head}}, gate_full);

      auto& full = shared.decoder_ring.start_filling(count, sizeof(shared.decoder[0]));
      for (int j = 0; j < kWidthTiles; ++j)
        ptx::load_box(&shared.decoder[count % 2][j], decoder, {{64 * j, neuron, head}}, full);
    }
  }
}

// The mask's bits for the lane's pairs of a 16 x 16 block. Two neighbouring lanes share a quad in
// each of two rows, so each draws one of them and they exchange halves.
DEVICE Operand draw_block(const Mask& mask, int first_token, int first_neuron) {
  const bool odd = lane() % 2;
  Operand block;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int neuron = first_neuron + 8 * half + lane() % 4 / 2 * 4;
    const auto [a, b] = mask.bits(first_token + lane() / 4 + 8 * odd, neuron).at;
    const u32 other = __shfl_xor_sync(common::kAllLanes, odd ? a : b, 1);
    block.pair[2 * half] = odd ? other : a;
    block.pair[2 * half + 1] = odd ? b : other;
  }
  return block;
}

DEVICE void sync_warpgroup(int warp) {
  warp < 4 ? ptx::sync_threads<1, 128>() : ptx::sync_threads<2, 128>();
}

// Writes LN(a) for the warp's rows, from `top` on. Those past the end repeat the last.
template <class Config>
DEVICE void normalize(const matmul::Call<Config>& call, const Context& context, int head, int top,
                      Tile (&tiles)[kWidthTiles], int warp) {
  sync_warpgroup(warp);  // all have finished the previous head's products
#pragma unroll 1
  for (u32 first = top; first < top + 16; first += kRowsAtOnce) {
    write_rows<Config::kWidth, kPaddedWidth, kRowsAtOnce>(
        [&](int r) {
          const auto a = context.row(head, min(int(first + r), call.rows - 1));
          return layer_norm<Config::kWidth>(widened(a));
        },
        [&](int r, u32 i, float x) {
          auto& vector = tiles[i / 64].vector((first + r) % 64, i / 8 % 8);
          ((BFloat16*)&vector)[i % 8] = common::narrow<BFloat16>(x);
        });
  }
  ptx::fence_async_proxy();
  sync_warpgroup(warp);
}

DEVICE void start_gate(Accumulator (&sums)[4], const Tile* normalized, const Tile* encoder_v) {
  const common::Steps a(normalized->descriptor()), b(encoder_v->descriptor());
  ptx::wgmma_fence();
  ptx::wgmma_nt<BFloat16, false, false, true>(sums, a + 0, b + 0);
#pragma unroll
  for (int j = 1; j < kPaddedWidth / 16; ++j)
    ptx::wgmma_nt<BFloat16, true, false, true>(sums, a + Tile::column_step(j),
                                               b + Tile::row_step(j));
  ptx::wgmma_commit();
}

template <class Config>
DEVICE void store(const Tokens<Config>& tokens, int top,
                  const Accumulator (&z)[kPaddedWidth / 16]) {
  const auto& call = tokens.call;
#pragma unroll
  for (int e = 0; e < 4; e += 2) {
    const int token = top + common::fragment_row(e), left = common::fragment_column(0);
    const int columns = token < call.rows ? call.columns - left : 0;
    const auto row = call.c[tokens.split][0][0][token];
    float* target = &row[left];
#pragma unroll
    for (int i = 0; i < kPaddedWidth / 4; ++i) {
      ptx::store_if(i / 2 * 8 + i % 2 < columns, *target,
                    z[i / 4].value[e + i / 2 % 2 * 4 + i % 2]);
      ptx::walk(target, (i % 2 ? 7 : 1) * row.stride[0]);
    }
  }
}

template <class Config>
DEVICE void consume(const matmul::Call<Config>& call, const Dropout& dropout,
                    const Context& context, Shared& shared, int warp) {
  ptx::wait_for_previous_kernel();
  const int group = warp / 4;
  const Mask first_mask(dropout, 0);
  u32 count = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Tokens<Config> tokens(call, index);
    const int top = tokens.row + 16 * warp;
    Accumulator z[kPaddedWidth / 16] = {};
#pragma unroll 1
    for (Step step(tokens); step.left > 0; step.advance(), ++count) {
      auto& stage = shared.gate[count % 2];
      if (step.starts_head)
        normalize(call, context, step.head, top, shared.normalized[group], warp);
      shared.gate_ring.full.wait(count);
      Accumulator gate[4], kept[4];  // `kept` is dropout(X)
      start_gate(gate, shared.normalized[group], stage.encoder_v);

      const common::BlockRow rows(&stage.fired[group], warp % 4);
      const Mask mask = first_mask.of_head(dropout, step.head);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Operand fired = rows.load(j);
        const Operand bits = Config::kDrops ? draw_block(mask, top, step.neuron + 16 * j) : fired;
        kept[j] = common::make_block([&](int e) {
          const float x = common::widen_element<BFloat16>(fired, e);
          return Config::kDrops ? x * mask.factor(bits.pair[e / 2], e % 2) : x;
        });
      }
      ptx::pin(kept);
      shared.decoder_ring.full.wait(count);
      ptx::stop_reordering();  // or all of this waits for the gate
      common::finish<0>(gate);
      shared.gate_ring.release(count);

      Operand y[4];
      common::round_blocks<BFloat16>(
          y, [&](int j, int e) { return kept[j].value[e] * relu(gate[j].value[e]); });
      common::start_product_nn<BFloat16>(z, y, shared.decoder[count % 2]);
      common::finish<0>(z);
      shared.decoder_ring.release(count);
    }
    store(tokens, top, z);
    matmul::RowWork<kConsumerWarps, true>::after_storing(tokens, warp);
  }
}

template <class Config>
DEVICE void run(const matmul::Call<Config>& call, const ptx::TensorMap& fired,
                const ptx::TensorMap& decoder, const ptx::TensorMap& encoder_v,
                const Dropout& dropout, const Context& context) {
  static_assert(Config::kRows == 16 * kConsumerWarps && Config::kColumns == kPaddedWidth);
  auto& shared = ptx::shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.gate_ring.init(), shared.decoder_ring.init();
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (const int warp = common::warp(); warp < kConsumerWarps) {
    ptx::grow_registers<232>();
    consume(call, dropout, context, shared, warp);
  } else {
    ptx::shrink_registers<40>();
    if (threadIdx.x == 32 * kConsumerWarps) produce(call, shared, fired, decoder, encoder_v);
  }
}

}  // namespace bdh::gate_decode
