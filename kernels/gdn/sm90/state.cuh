// Moves a block's half of a state between device memory and the scan's registers.
//
// Straight from the registers' layout, accesses would come in runs of only 32 bytes. So the state
// is staged through the K and Q tiles of a stage, as 128 lines of 64 floats that run along
// whichever of its axes is contiguous.
#pragma once

#include "common/view.cuh"
#include "gdn/sm90/shared.cuh"
#include "ptx/barrier.cuh"

namespace gdn::sm90 {

using common::Quad;

// Row v and column k of the blocks is element [k, v] of the state.
using TransposedState = Accumulator[kHeadSize / 16];

template <class Float>
class StateMover {
  static constexpr int kColumns = kHeadSize / kConsumerBlocks, kLineQuads = kColumns / 4;
  static constexpr int kLinesAtOnce = kWarpgroup / kLineQuads, kQuads = kHeadSize / kLinesAtOnce;

  float* const buffer;
  const int warp, line, position;  // of the thread's first quad
  const bool along_keys;
  View<Float, 2> quads;

 public:
  struct Fetched {
    Quad at[kQuads];
  };

  // `state` is [key, value]. Every thread of the warpgroup makes the same calls.
  DEVICE StateMover(View<Float, 2> state, int first_column, Stage& stage, int warp, int lane)
      : buffer((float*)&stage.k),
        warp(warp),
        line((32 * warp + lane) / kLineQuads),
        position(lane % kLineQuads * 4),
        along_keys(state.stride[0] == sizeof(float)) {
    const i64 by_key = state.stride[0], by_value = state.stride[1];
    quads = along_keys
                ? View<Float, 2>{&state[line % 2 * kColumns + position][first_column + line / 2],
                                 {kLinesAtOnce / 2 * by_value, by_key}}
                : View<Float, 2>{&state[line][first_column + position],
                                 {kLinesAtOnce * by_key, by_value}};
  }

  // A load is split into `fetch` and `take`, so that the previous state can be stored in between.
  DEVICE void fetch(Fetched& fetched) const {
    each_quad([&](int i, const Float* stored) { fetched.at[i] = *(const Quad*)stored; },
              [&](int i, int n, float stored) { fetched.at[i].at[n] = stored; });
  }

  DEVICE void take(const Fetched& fetched, TransposedState& state) const {
    sync_warps();
#pragma unroll
    for (int i = 0; i < kQuads; ++i) own_quad(i) = fetched.at[i];
    sync_warps();
    each_element(state, [](float& x, float held) { x = held; });
  }

  DEVICE void store(TransposedState& state) const {
    sync_warps();
    each_element(state, [](float x, float& held) { held = x; });
    sync_warps();
    each_quad([&](int i, Float* stored) { *(Quad*)stored = own_quad(i); },
              [&](int i, int n, float& stored) { stored = own_quad(i).at[n]; });
  }

 private:
  DEVICE static void sync_warps() { ptx::sync_threads<3, kWarpgroup>(); }

  // The buffer is swizzled, so that the four lanes of a fragment's row, or the four rows of half a
  // warp, hit different banks.
  DEVICE float& at(u32 line, u32 position) const {
    return buffer[kColumns * line + (position ^ line / 2 % 4 * 8)];
  }

  DEVICE Quad& own_quad(int i) const {
    return reinterpret_cast<Quad*>(&at(line, position))[kWarpgroup * i];
  }

  template <class VisitQuad, class VisitElement>
  DEVICE void each_quad(VisitQuad visit_quad, VisitElement visit_element) const {
    const i64 by_quad = quads.stride[0], by_element = quads.stride[1];
    Float* stored = quads.data;
    if (quads[0].allows_quads() && by_quad % sizeof(Quad) == 0) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i, ptx::walk(stored, by_quad)) visit_quad(i, stored);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) {
        visit_element(i / 4, i % 4, *stored);
        ptx::walk(stored, i % 4 < 3 ? by_element : by_quad - 3 * by_element);
      }
    }
  }

  template <class Visit>
  DEVICE void each_element(TransposedState& state, Visit visit) const {
    const auto each = [&](auto held) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const int j = i / 8, e = i % 8;
        visit(state[j].value[e], held(j, e));
      }
    };
    // Each address is one of the lane's first few plus a constant. Otherwise the compiler would
    // compute a separate address for every element.
    const u32 key = common::fragment_column(0), value = 16 * warp + common::fragment_row(0);
    if (along_keys) {
      each([&](int j, int e) -> float& {
        const int eights = 2 * j + e / 4;
        const int offset = eights / 4 * 32 + e % 2 + e / 2 % 2 * 8 * kHeadSize;
        return (&at(2 * value, key + eights % 4 * 8))[offset];
      });
    } else {
      each([&](int j, int e) -> float& {
        return (&at(key, value + e / 2 % 2 * 8))[kColumns * (16 * j + e / 4 * 8 + e % 2)];
      });
    }
  }
};

// Holds the scan's state, and exchanges it between two jobs: it stores the old job's final state
// and loads the new job's initial one.
template <class Config>
struct StateHandover {
  Shared<Config>& shared;
  const int warp;
  TransposedState state = {};
  View<float, 2> unsaved = {};  // where `state` has yet to be stored; null if nowhere

  DEVICE void begin(const Job<Config>& job, u32 item) {
    if (const auto initial = job.initial_state(); initial.data) {
      // At the start of a launch, the state's loads would delay those of the keys, which are more
      // urgent because they still have to be prepared. So the keys go first.
      if (item == 0 && job.chunks > 0) shared.keys_full.wait(item);
      const auto incoming = mover(initial, item);
      typename StateMover<const float>::Fetched fetched;
      incoming.fetch(fetched);
      save(item);
      incoming.take(fetched, state);
      return;
    }
    save(item);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      state[j] = make_block([&](int e) {
        const int value = job.first_column + 16 * warp + fragment_row(e);
        return float(job.is_linear_part && 16 * j + fragment_column(e) == value);
      });
    }
  }

  DEVICE void end(const Job<Config>& job) {
    unsaved = job.final_state(Config::kPass == Pass::kReverse);
  }

  DEVICE void save(u32 item) {
    if (unsaved.data) mover(unsaved, item).store(state);
  }

 private:
  template <class Float>
  DEVICE StateMover<Float> mover(View<Float, 2> stored, u32 item) {
    // With gains, the scan has no registers for addresses that are kept from job to job.
    int warp = this->warp, lane = common::lane();
    if constexpr (kHasGains<Config>) ptx::pin(warp), ptx::pin(lane);
    return {stored, Cluster<Config>::rank() * kHeadSize / kConsumerBlocks, shared.stage(item - 1),
            warp, lane};
  }
};

}  // namespace gdn::sm90
