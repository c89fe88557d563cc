// The backward pass on any card, for any head size: its formulas, and what its kernels share.
//
// With c the running sum of g and D[t,s] = e^(c_t - c_s) for s <= t, two scans walk a sequence in
// chunks of 16 tokens. Neither needs the other. Forwards with the state S, backwards with dS:
//
//     N = D * K K^T below the diagonal     P = scale D * Q K^T     G = (I + N beta)^-1 N
//     E = (I - G beta) (V - e^c K S)       S  = e^c_last S + K^T e^(c_last - c) beta E
//     Z = (I - G^T beta) (P^T dO + e^(c_last - c) K dS)
//                                          dS = e^c_last dS + (scale Q^T e^c dO - K^T e^c beta Z)
//
// E and Z are what the token loop calls v - k^T S and k^T dS, so they know nothing of chunks. Given
// them, S before a segment of 64 tokens and dS after it, every segment is on its own. With c from
// the segment's start, dV = beta Z, Delta = beta E, and sums over the value heads of a key head:
//
//     A = scale D * dO Delta^T             B = -D * dV Delta^T below the diagonal
//     dQ = A K + scale e^c dO S^T          dbeta_t = Z_t . E_t
//     dK = A^T Q + (B + B^T) K - e^c dV S^T + e^(c_last - c) Delta dS^T
//
// g_t weighs every path from a write before t to a read from t on, S being written before the
// segment and dS read after it. dg_t sums just those, so that nothing cancels under strong decay.
//
//     prepare.cuh   Q and K as tiles, the gates, G and P
//     scan.cuh      E, Z and the checkpoints of S and dS
//     within.cuh    A, B, dV, dbeta, and the paths between two tokens of a segment
//     across.cuh    dQ, dK, and the paths through the checkpoints
//     finish.cuh    dg, and the way back through normalize_qk
//
// Sums, the states and E and Z within a scan are float32. Every operand of a product is a
// Config::Block: one 16-bit number, two bfloat16 numbers, or a float (common/block.cuh).
//
// The rows of q, k, v and dO are dense, 16-byte aligned, and padded with zeros to eight elements.
#pragma once

#include "gdn/backward/tiles.cuh"
#include "gdn/call.cuh"
#include "gdn/chunk_index.cuh"
#include "ptx/math.cuh"

namespace gdn::backward {

constexpr int kChunk = 16, kChunks = 4, kSegment = kChunks * kChunk;
constexpr int kPairs = kChunks * (kChunks + 1) / 2;  // of a chunk and one that is not later

DEVICE int pair_of(int reader, int writer) { return reader * (reader + 1) / 2 + writer; }

template <class Config>
constexpr int kKeyBlocks = ceil_div(Config::kKeySize, 16);
template <class Config>
constexpr int kValueBlocks = ceil_div(Config::kValueSize, 16);

// Running sums of g are doubles, or the differences after a reset would lose their digits.
DEVICE float decay_between(double earlier, double later) {
  return ptx::exp2(float(later - earlier) * 1.44269504f);
}

// What the scans need of a chunk.
template <class Config>
struct PreparedChunk {
  Tile<Config> g, p;
  common::ColumnVector<kChunk> from_start, to_end, beta;
};

// For one segment of one key head. Tokens past the sequence's end are zeros, here and below.
template <class Config>
struct KeySegment {
  Tile<Config> q[kChunks][kKeyBlocks<Config>], k[kChunks][kKeyBlocks<Config>];  // normalised
  Tile<Config> a[kPairs], b[kPairs];
  float query_scale[kSegment], key_scale[kSegment];  // what normalised them
};

// For sixteen value columns of a segment.
template <class Config>
struct Slab {
  struct Tokens {
    Tile<Config> e[kChunks], z[kChunks], grad[kChunks];  // [token, value]
  } tokens;
  struct Checkpoints {
    Tile<Config> state, gradient;  // [value, key]
  } checkpoints[kKeyBlocks<Config>];
};

// For one segment of one value head.
template <class Config>
struct ValueSegment {
  PreparedChunk<Config> records[kChunks];
  Slab<Config> slabs[kValueBlocks<Config>];
  double c[kSegment];
  float from_start[kSegment], to_end[kSegment], beta[kSegment];
  // Partial sums of paths, each from one warp. dg_t takes `ends` from t on and `starts` before t.
  float ends[kKeyBlocks<Config> + kChunks + 1][kSegment], starts[kKeyBlocks<Config>][kSegment];
};

template <class Config>
struct Call {
  using Element = typename Config::Element;
  View<const Element, 4> q, k, v, grad;    // [batch, token, head, channel]
  View<const typename Config::Gate, 3> g;  // [batch, token, head]
  View<const typename Config::Beta, 3> beta;
  View<Element, 4> dq, dk, dv;  // dense
  View<typename Config::Gate, 3> dg;
  View<typename Config::Beta, 3> dbeta;
  View<const float, 4> state, grad_state;  // [sequence, head, key, value]; null for zeros
  View<float, 4> dstate;                   // null when unwanted
  KeySegment<Config>* key_segments;        // [place, key head]
  ValueSegment<Config>* value_segments;    // [place, value head]
  Offsets offsets;
  ChunkIndex<kSegment> segment_index;
  int tokens, key_heads, value_heads;
  int cyclic_heads, normalize;
  float scale;
};

// Some tokens of one sequence, to its end.
struct Stretch {
  int batch, first_token, length;

  template <class Config>
  DEVICE Stretch(const Call<Config>& call, int sequence)
      : batch(sequence), first_token(0), length(call.tokens) {
    if (!call.offsets.data) return;
    batch = 0;
    first_token = call.offsets.load(sequence, 0, call.tokens);
    length = call.offsets.load(sequence + 1, first_token, call.tokens) - first_token;
  }

  template <class Array>
  DEVICE auto of(const Array& array, int head) const {
    return array[batch].from(first_token).head(head);
  }
};

// One segment of one key head, which is a block's work in every kernel but the scan.
template <class Config>
struct Segment {
  const Call<Config>& call;
  int place, key_head, sequence;
  Stretch tokens;  // none at a place that no sequence uses

  DEVICE Segment(const Call<Config>& call, u32 index)
      : call(call),
        place(index / call.key_heads),
        key_head(index % call.key_heads),
        sequence(call.segment_index.sequence_at(call, place)),
        tokens(call, sequence) {
    const int segment = place - call.segment_index.first_of(call, sequence);
    const bool used = u32(segment) < u32(ceil_div(tokens.length, kSegment));
    tokens.first_token += used ? segment * kSegment : 0;
    tokens.length = used ? tokens.length - segment * kSegment : 0;
  }

  // The value heads that read its keys.
  DEVICE int readers() const { return call.value_heads / call.key_heads; }
  DEVICE int head(int reader) const {
    return call.cyclic_heads ? reader * call.key_heads + key_head : key_head * readers() + reader;
  }

  DEVICE KeySegment<Config>& keys() const {
    return call.key_segments[i64(place) * call.key_heads + key_head];
  }
  DEVICE ValueSegment<Config>& values(int reader) const {
    return call.value_segments[i64(place) * call.value_heads + head(reader)];
  }

  // A chunk's rows of one head.
  template <int kSize, class Element>
  DEVICE Rows<Element, kSize> rows(const View<Element, 4>& array, int head, int chunk) const {
    return {tokens.of(array, head).from(chunk * kChunk), tokens.length - chunk * kChunk};
  }
};

}  // namespace gdn::backward
