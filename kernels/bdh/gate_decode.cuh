// The gate and the decoder's product in one kernel, so that Y never leaves the registers (9.0):
//
//     Y = dropout(X * relu(LN(a) Ey))          z = sum over heads of Y U
//
// The parameters are those of matmul/product.cuh for X U, in bfloat16, with D up to 256. A block
// owns 128 tokens of z at a time, and a step is 64 neurons of one head. The gate's sums for a step
// become Y, rounded to bfloat16, which is then the left operand of the step's product with U.
//
// The roles are those of matmul/tiled_wgmma.cuh. One warpgroup multiplies while the other computes
// its Y. Each of the three rings is filled by the producer and released by every consumer warp.
#pragma once

#include "bdh/epilogue.cuh"
#include "common/ring.cuh"
#include "common/tile.cuh"
#include "matmul/tensor_map.cuh"
#include "ptx/registers.cuh"

namespace bdh::gate_decode {

using common::Accumulator;
using common::lane;
using common::Operand;
using common::Tile;

constexpr int kConsumerWarps = 8, kThreads = 32 * kConsumerWarps + 128;
constexpr int kWidth = 256, kWidthTiles = kWidth / 64;
constexpr int kPrefetchedSteps = 3;  // of X, which comes from device memory

template <class Config>
using Tokens = matmul::Tile<Config, 64>;

struct TensorMaps {
  ptx::TensorMap normalized, encoder_v;  // LN(a) and Ey
};

// The barriers of a ring of kSlots buffers.
template <int kSlots>
struct Handover {
  common::BarrierRing<kSlots> full, empty;

  DEVICE void init() {
    for (int i = 0; i < kSlots; ++i)
      ptx::mbarrier_init(full[i], 1), ptx::mbarrier_init(empty[i], kConsumerWarps);
  }

  // Waits for the slot of `item`, and returns the barrier on which its loads count.
  DEVICE ptx::Mbarrier& start_filling(u32 item, int bytes) {
    empty.wait_for_predecessor(item);
    ptx::arrive_expecting(full[item], bytes);
    return full[item];
  }

  DEVICE void release(u32 item) {
    __syncwarp();
    ptx::arrive(empty[item], lane() == 0);
  }
};

struct Shared {
  Tile normalized[2][kWidthTiles];  // of each warpgroup's tokens; it stays for all steps of a head
  struct GateStage {
    Tile encoder_v[kWidthTiles], fired[2];
  } gate[2];
  Tile decoder[2][kWidthTiles];
  Handover<1> normalized_ring;
  Handover<2> gate_ring, decoder_ring;
};

template <class Config>
DEVICE bool starts_head(const Tokens<Config>& tokens, int step) {
  return step == 0 || tokens.term(step) == 0;
}

template <class Config>
DEVICE void produce(const matmul::Call<Config>& call, Shared& shared, const ptx::TensorMap& fired,
                    const ptx::TensorMap& decoder, const TensorMaps& maps) {
  matmul::start_loading(fired, decoder);
  u32 count = 0, heads = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Tokens<Config> tokens(call, index);
    const auto fired_at = [&](int step) {
      return matmul::corner_of<false>(call.a, tokens, tokens.row, step);
    };
    for (int step = 0; step < tokens.steps; ++step, ++count) {
      const int head = tokens.addend(step), neuron = tokens.term(step);
      if (step + kPrefetchedSteps < tokens.steps)
        ptx::prefetch_box(fired, fired_at(step + kPrefetchedSteps));

      auto& gate = shared.gate[count % 2];
      ptx::Mbarrier& gate_full = shared.gate_ring.start_filling(count, sizeof(gate));
      ptx::load_box(gate.encoder_v, maps.encoder_v, {{neuron, 0, head}}, gate_full);
      ptx::load_box(gate.fired, fired, fired_at(step), gate_full);

      if (starts_head(tokens, step)) {
        auto& full = shared.normalized_ring.start_filling(heads++, sizeof(shared.normalized));
        for (int i = 0; i < 2 * kWidthTiles; ++i) {
          const int group = i / kWidthTiles, j = i % kWidthTiles;
          ptx::load_box(&shared.normalized[group][j], maps.normalized,
                        {{64 * j, tokens.row + 64 * group, head}}, full);
        }
      }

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

DEVICE void start_gate(Accumulator (&sums)[4], const Tile* normalized, const Tile* encoder_v) {
  const common::Steps a(normalized->descriptor()), b(encoder_v->descriptor());
  ptx::wgmma_fence();
  ptx::wgmma_nt<BFloat16, false, false, true>(sums, a + 0, b + 0);
#pragma unroll
  for (int j = 1; j < kWidth / 16; ++j)
    ptx::wgmma_nt<BFloat16, true, false, true>(sums, a + Tile::column_step(j),
                                               b + Tile::row_step(j));
  ptx::wgmma_commit();
}

template <class Config>
DEVICE void store(const Tokens<Config>& tokens, int top, const Accumulator (&z)[kWidth / 16]) {
  const auto& call = tokens.call;
#pragma unroll
  for (int e = 0; e < 4; e += 2) {
    const int token = top + common::fragment_row(e), left = common::fragment_column(0);
    const int columns = token < call.rows ? call.columns - left : 0;
    const auto row = call.c[tokens.split][0][0][token];
    float* target = &row[left];
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      ptx::store_if(i / 2 * 8 + i % 2 < columns, *target,
                    z[i / 4].value[e + i / 2 % 2 * 4 + i % 2]);
      ptx::walk(target, (i % 2 ? 7 : 1) * row.stride[0]);
    }
  }
}

template <class Config>
DEVICE void consume(const matmul::Call<Config>& call, const Dropout& dropout, Shared& shared,
                    int warp) {
  ptx::wait_for_previous_kernel();
  const int group = warp / 4;
  const Mask first_mask(dropout, 0);
  u32 count = 0, heads = 0;
  for (u32 index = blockIdx.x; index < u32(call.tiles); index += gridDim.x) {
    const Tokens<Config> tokens(call, index);
    const int top = tokens.row + 16 * warp;
    Accumulator z[kWidth / 16] = {};
#pragma unroll 1
    for (int step = 0; step < tokens.steps; ++step, ++count) {
      auto& stage = shared.gate[count % 2];
      if (starts_head(tokens, step)) shared.normalized_ring.full.wait(heads);
      shared.gate_ring.full.wait(count);
      Accumulator gate[4];
      start_gate(gate, shared.normalized[group], stage.encoder_v);

      const common::BlockRow rows(&stage.fired[group], warp % 4);
      const Mask mask = first_mask.of_head(dropout, tokens.addend(step));
      const int neuron = tokens.term(step);
      Operand fired[4], bits[4], y[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        fired[j] = rows.load(j);
        if constexpr (Config::kDrops) bits[j] = draw_block(mask, top, neuron + 16 * j);
      }
      if constexpr (Config::kDrops) ptx::pin(bits);
      common::finish<0>(gate);
      common::round_blocks<BFloat16>(y, [&](int j, int e) {
        const float gated = common::widen_element<BFloat16>(fired[j], e) * relu(gate[j].value[e]);
        return Config::kDrops ? gated * mask.factor(bits[j].pair[e / 2], e % 2) : gated;
      });
      shared.decoder_ring.full.wait(count);
      common::start_product_nn<BFloat16>(z, y, shared.decoder[count % 2]);

      shared.gate_ring.release(count);
      if (step + 1 == tokens.steps || starts_head(tokens, step + 1))
        shared.normalized_ring.release(heads++);
      common::finish<0>(z);
      shared.decoder_ring.release(count);
    }
    store(tokens, top, z);
  }
}

template <class Config>
DEVICE void run(const matmul::Call<Config>& call, const ptx::TensorMap& fired,
                const ptx::TensorMap& decoder, const TensorMaps& maps, const Dropout& dropout) {
  static_assert(Config::kRows == 16 * kConsumerWarps && Config::kColumns == kWidth);
  auto& shared = ptx::shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.normalized_ring.init(), shared.gate_ring.init(), shared.decoder_ring.init();
    ptx::fence_async_proxy();
  }
  __syncthreads();
  if (const int warp = common::warp(); warp < kConsumerWarps) {
    ptx::grow_registers<232>();
    consume(call, dropout, shared, warp);
  } else {
    ptx::shrink_registers<40>();
    if (threadIdx.x == 32 * kConsumerWarps) produce(call, shared, fired, decoder, maps);
  }
}

}  // namespace bdh::gate_decode
