// The four warps of segment_gradients that move data between device memory and shared memory.
#pragma once

#include "gdn/sm90/window.cuh"
#include "gdn/sm90_backward/shared.cuh"
#include "ptx/bulk_copy.cuh"
#include "ptx/pdl.cuh"

namespace gdn::sm90_backward {

// Calls move(i, j, corner) for tile [i][j] of one head's Rows.
template <class Move>
DEVICE void each_tile(const Segment& segment, int head, Move move) {
#pragma unroll 1
  for (int n = 0; n < 4; ++n) {
    const int i = n / 2, j = n % 2;
    move(i, j,
         sm90::window(segment.batch, segment.first_token + 64 * i, segment.tokens - 64 * i, head,
                      64 * j));
  }
}

DEVICE void prefetch_rows(const ptx::TensorMap& tensor_map, const Segment& segment, int head) {
  each_tile(segment, head, [&](int, int, ptx::Coordinates corner) {
    if (!sm90::is_empty(corner)) ptx::prefetch_box(tensor_map, corner);
  });
}

DEVICE void load_rows(Rows& rows, const ptx::TensorMap& tensor_map, const Segment& segment,
                      int head, ptx::Mbarrier& full_barrier) {
  each_tile(segment, head, [&](int i, int j, ptx::Coordinates corner) {
    sm90::load_window(rows[i][j], tensor_map, corner, full_barrier);
  });
}

DEVICE void store_rows(const ptx::TensorMap& tensor_map, const Rows& rows, const Segment& segment,
                       int head) {
  each_tile(segment, head, [&](int i, int j, ptx::Coordinates corner) {
    if (!sm90::is_empty(corner)) ptx::store_box(tensor_map, corner, &rows[i][j]);
  });
}

// The heads thread. `item` counts the value heads that the block has processed.
template <class Config>
DEVICE void move_heads(const Call<Config>& call, Shared& shared, const TensorMaps& tensor_maps) {
  u32 item = 0;
  each_head(call, [&](const Segment& segment, int i) {
    const int head = segment.head(i);
    const i64 checkpoint = i64(segment.index) * call.value_heads + head;
    ptx::Mbarrier& states = shared.states_full[item];
    shared.states_empty.wait_for_predecessor(item);
    ptx::arrive_expecting(states, 2 * sizeof(Checkpoint));
    ptx::load_bytes(&shared.state, call.states + checkpoint, sizeof(Checkpoint), states);
    ptx::load_bytes(&shared.grad_state, call.grad_states + checkpoint, sizeof(Checkpoint), states);
    if (item > 0) {
      prefetch_rows(tensor_maps.error, segment, head);
      prefetch_rows(tensor_maps.grad_v, segment, head);
      prefetch_rows(tensor_maps.grad_out, segment, head);
    }
    if (item > 0 && i == 0) {
      prefetch_rows(tensor_maps.k, segment, segment.key_head);
      prefetch_rows(tensor_maps.q, segment, segment.key_head);
    }
    shared.grad_out_empty.wait_for_predecessor(item);
    ptx::arrive_expecting(shared.grad_out_full[item], sizeof(Rows));
    load_rows(shared.grad_out, tensor_maps.grad_out, segment, head, shared.grad_out_full[item]);
    shared.errors_empty.wait_for_predecessor(item);
    ptx::wait_stores_read();
    ptx::arrive_expecting(shared.errors_full[item], 2 * sizeof(Rows));
    load_rows(shared.error, tensor_maps.error, segment, head, shared.errors_full[item]);
    load_rows(shared.grad_v, tensor_maps.grad_v, segment, head, shared.errors_full[item]);
    if constexpr (!kHasGains<Config>) {
      shared.grad_v_full.wait(item);
      store_rows(tensor_maps.grad_v, shared.grad_v, segment, head);
    }
    ++item;
  });
  shared.states_empty.wait_for_predecessor(item);
  shared.is_complete = true;
  ptx::arrive(shared.states_full[item]);
  ptx::wait_stores_read();
}

template <class Config>
DEVICE void move_keys(const Call<Config>& call, Shared& shared, const TensorMaps& tensor_maps) {
  // K is needed long before Q, so it is replaced first. At first `previous` has no tokens, and
  // nothing is stored.
  Segment previous = {};
  const auto store = [&](const ptx::TensorMap& tensor_map, const Rows& rows) {
    store_rows(tensor_map, rows, previous, previous.key_head);
    ptx::wait_stores_read();
  };
  each_segment(call, [&](const Segment& segment) {
    store(tensor_maps.grad_k, shared.k);
    ptx::arrive_expecting(shared.keys_full[0], sizeof(Rows));
    load_rows(shared.k, tensor_maps.k, segment, segment.key_head, shared.keys_full[0]);
    store(tensor_maps.grad_q, shared.q);
    ptx::arrive_expecting(shared.queries_full[0], sizeof(Rows));
    load_rows(shared.q, tensor_maps.q, segment, segment.key_head, shared.queries_full[0]);
    shared.grad_qk_full.wait(segment.number);
    ptx::fence_async_proxy();
    previous = segment;
  });
  store(tensor_maps.grad_k, shared.k);
  store(tensor_maps.grad_q, shared.q);
}

constexpr int kLaneTokens = kSegment / 32;

DEVICE float sum_of_lower_lanes(float x) {
  const float sum = __shfl_up_sync(common::kAllLanes, common::running_sum(x), 1);
  return lane() ? sum : 0.f;
}

// Loads the lane's tokens, with zeros from `tokens` on. It advances one pointer, since these warps
// have too few registers for an address per load.
template <class Element>
DEVICE void load_lane_tokens(float (&x)[kLaneTokens], View<const Element, 1> row, int first,
                             int tokens) {
  const Element* address = &row[first];
#pragma unroll
  for (int n = 0; n < kLaneTokens; ++n) {
    const u32 bits = ptx::load_bits_if(first + n < tokens, *address);
    if constexpr (kSame<Element, float>) {
      x[n] = __uint_as_float(bits);
    } else {
      x[n] = widen(Element{u16(bits)});
    }
    ptx::walk(address, row.stride[0]);
  }
}

// A head's gates are loaded while the previous head runs, and go to shared memory once it has
// ended.
template <class Config>
DEVICE void load_gates(const Call<Config>& call, Shared& shared) {
  each_head(call, [&](const Segment& segment, int i) {
    LaneGains gains;
    if constexpr (kHasGains<Config>) {
      int index = lane();
      ptx::pin(index);
      const auto* checkpoints = index < 16 ? call.states : call.grad_states;
      const i64 checkpoint = i64(segment.index) * call.value_heads + segment.head(i);
      gains = LaneGains(checkpoints[checkpoint], segment.tokens, call.scale);
    }
    int first = kLaneTokens * lane();
    ptx::pin(first);
    float c[kLaneTokens], beta[kLaneTokens], sum = 0.f;
    load_lane_tokens(c, segment.select(call.g, i), first, segment.tokens);
    load_lane_tokens(beta, segment.select(call.beta, i), first, segment.tokens);
#pragma unroll
    for (float& x : c) x = sum += clamped_log2(x);
    const float earlier = sum_of_lower_lanes(sum);
    shared.grad_c_full.wait_for_predecessor(segment.item(i));
    if constexpr (kHasGains<Config>) gains.store(shared.gains, i == 0);
#pragma unroll
    for (int n = 0; n < kLaneTokens; ++n) {
      shared.log2_decay[first + n] = earlier + c[n];
      shared.beta[first + n] = beta[n];
    }
    ptx::arrive(shared.grad_out_full[segment.item(i)]);
  });
}

// With gains, dV = beta Z cannot replace Z in shared memory: it may be subnormal where Z is not.
// Half a warp stores a row.
DEVICE void store_grad_v(View<Half, 2> rows, Shared& shared, int tokens) {
  using Vector = common::Vector<u32, 4>;
  int index = lane();
  ptx::pin(index);
  const float inverse_gain = shared.gains.reverse().inverse_errors;
  Vector* target = (Vector*)rows[index / 16].data + index % 16;
#pragma unroll 1
  for (u32 first = 0; first < tokens; first += 4) {
    Vector vectors[2];
    float factors[2];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const u32 t = first + 2 * n + index / 16;
      vectors[n] = shared.grad_v[first / 64][index / 8 % 2].vector(t % 64, index % 8);
      factors[n] = shared.beta[t] * inverse_gain;
    }
#pragma unroll
    for (int n = 0; n < 2; ++n, ptx::walk(target, 2 * rows.stride[0])) {
#pragma unroll
      for (u32& pair : vectors[n].at) {
        pair = common::narrow_pair<Half>(common::widen_from_pair<Half>(pair, 0) * factors[n],
                                         common::widen_from_pair<Half>(pair, 1) * factors[n]);
      }
      if (first + 2 * n + index / 16 < tokens) *target = vectors[n];
    }
  }
}

// dg is a suffix sum of dc, so the lanes run backwards: lane 0 takes the last four tokens.
template <class Config>
DEVICE void store_gate_gradients(const Call<Config>& call, Shared& shared) {
  each_head(call, [&](const Segment& segment, int i) {
    if (lane() == 0)
      shared.grad_beta = segment.select(call.grad_beta, i).data, shared.tokens = segment.tokens;
    ptx::arrive(shared.grad_out_full[segment.item(i)]);
    if constexpr (kHasGains<Config>) {
      shared.grad_v_full.wait(segment.item(i));
      store_grad_v(segment.select(call.grad_v, i), shared, segment.tokens);
      ptx::arrive(shared.errors_empty[segment.item(i)]);
      ptx::arrive(shared.grad_c_full[segment.item(i)]);
    }
    shared.grad_c_full.wait(segment.item(i));
    int last = kSegment - 1 - kLaneTokens * lane();
    ptx::pin(last);
    float sums[kLaneTokens], sum = 0.f, later_sum = 0.f;
#pragma unroll
    for (int n = 0; n < kLaneTokens; ++n) sums[n] = sum += shared.grad_c[last - n];
#pragma unroll
    for (float part : shared.end_term) later_sum += part;
    later_sum += sum_of_lower_lanes(sum);
#pragma unroll
    for (int n = 0; n < kLaneTokens; ++n) {
      segment.select(call.grad_g, i)
          .store_if(last - n < segment.tokens, last - n, later_sum + sums[n]);
    }
  });
}

}  // namespace gdn::sm90_backward
