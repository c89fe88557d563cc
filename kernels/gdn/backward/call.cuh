// The backward pass for any card and any head size: its formulas, and the data its kernels share.
//
// Let c be the running sum of g, D[t,s] = e^(c_t - c_s) for s <= t, and * the element-wise product.
// Two independent scans walk a sequence in chunks of 16 tokens, one forwards with the state S and
// one backwards with its gradient dS:
//
//     N = D * K K^T below the diagonal     P = scale D * Q K^T     G = (I + N beta)^-1 N
//     E = (I - G beta) (V - e^c K S)       S  = e^c_last S + K^T e^(c_last - c) beta E
//     Z = (I - G^T beta) (P^T dO + e^(c_last - c) K dS)
//                                          dS = e^c_last dS + (scale Q^T e^c dO - K^T e^c beta Z)
//
// The rows of E and Z are the token loop's v - k^T S and k^T dS, so they do not depend on the
// chunking. Given them, and checkpoints of S before and dS after each segment of 64 tokens, the
// segments are independent. With c counted from the segment's start, dV = beta Z, Delta = beta E,
// and sums over the value heads of a key head:
//
//     A = scale D * dO Delta^T             B = -D * dV Delta^T below the diagonal
//     dQ = A K + scale e^c dO S^T          dbeta_t = Z_t . E_t
//     dK = A^T Q + (B + B^T) K - e^c dV S^T + e^(c_last - c) Delta dS^T
//
// A path is the term of dg that links one write of the state to one later read. S counts as written
// before the segment, and dS as read after it. g_t decays the paths from a write before t to a read
// from t on, and dg_t sums just those, so that nothing cancels under strong decay.
//
//     prepare.cuh   Q and K as tiles, the gates, G and P
//     scan.cuh      E, Z and the checkpoints of S and dS
//     within.cuh    A, B, dV, dbeta, and the paths between two tokens of a segment
//     across.cuh    dQ, dK, and the paths through the checkpoints
//     finish.cuh    dg, and the gradient of normalize_qk
//
// Sums, the states, and E and Z within a scan are float32. Every operand of a product is rounded to
// a Config::Block: one or two bfloat16 limbs, a float (common/block.cuh), or a Half with a scale
// for each block (common/scaled_block.cuh). q, k and dO need no scale, and are a Config::RowBlock.
//
// The rows of q, k, v and dO are dense, 16-byte aligned, and padded with zeros to a multiple of
// eight elements.
#pragma once

#include "gdn/segments/segment.cuh"
#include "ptx/math.cuh"

namespace gdn::backward {

using namespace segments;

// Running sums of g are doubles: in float32, the differences after a reset would lose their digits.
DEVICE float decay_between(double earlier, double later) {
  return ptx::exp2(float(later - earlier) * 1.44269504f);
}

// With scaled blocks: bounds on what a chunk's keys and queries add to an entry of a state, if
// their weights are at most 1. They are at least 1, and so bound those weights too.
template <bool kWanted>
struct Reach {};
template <>
struct alignas(16) Reach<true> {
  float of_keys, of_queries;
};

// What the scans need of a chunk.
template <class Config>
struct PreparedChunk : Reach<kScaled<Config>> {
  Tile<Config> g, p;
  common::ColumnVector<kChunk> from_start, to_end, beta;  // e^c, e^(c_last - c), beta

  DEVICE float chunk_decay() const { return from_start.stored[3].slot[3]; }
};

// With normalize_qk, a Half dQ and dK wait in their arrays for finish.cuh with a scale for each
// block, since their true values may be subnormal.
template <class Config>
constexpr bool kScalesGradients = kSame<typename Config::Element, Half>;

template <class Config, bool = kScalesGradients<Config>>
struct GradientScales {};
template <class Config>
struct GradientScales<Config, true> {
  float dq_scale[kChunks][kKeyBlocks<Config>], dk_scale[kChunks][kKeyBlocks<Config>];
};

// Scratch for one segment of one key head. Here and below, tokens past the end are zeros.
template <class Config>
struct KeySegment : GradientScales<Config> {
  RowTile<Config> q[kChunks][kKeyBlocks<Config>], k[kChunks][kKeyBlocks<Config>];  // normalised
  Tile<Config> a[kPairs], b[kPairs];
  float query_scale[kSegment], key_scale[kSegment];  // the normalising factors
};

// Scratch for one segment of one value head.
template <class Config>
struct ValueSegment {
  PreparedChunk<Config> prepared[kChunks];
  Slab<Config> slabs[kValueBlocks<Config>];
  double c[kSegment];
  float from_start[kSegment], to_end[kSegment], beta[kSegment];
  // Partial sums of paths by token, each from one warp. dg_t is the sum of `ends` from token t on
  // and of `starts` before t.
  float ends[kKeyBlocks<Config> + kChunks + 1][kSegment], starts[kKeyBlocks<Config>][kSegment];
};

template <class Config>
struct Call {
  using Element = typename Config::Element;
  View<const Element, 4> q, k, v, grad;    // [batch, token, head, channel]; `grad` is dO
  View<const typename Config::Gate, 3> g;  // [batch, token, head]
  View<const typename Config::Beta, 3> beta;
  View<Element, 4> dq, dk, dv;  // dense
  View<typename Config::Gate, 3> dg;
  View<typename Config::Beta, 3> dbeta;
  View<const float, 4> state, grad_state;  // [sequence, head, key, value]; null for zeros
  View<float, 4> dstate;                   // null when unwanted
  KeySegment<Config>* key_segments;        // [segment index, key head]
  ValueSegment<Config>* value_segments;    // [segment index, value head]
  Offsets offsets;
  ChunkIndex<kSegment> segment_index;
  int tokens, key_heads, value_heads;
  int cyclic_heads, normalize;
  float scale;
};

// The tokens of one sequence, from `first_token` to its end.
struct TokenRange {
  int batch, first_token, length;

  template <class Config>
  DEVICE TokenRange(const Call<Config>& call, int sequence)
      : batch(sequence), first_token(0), length(call.tokens) {
    if (!call.offsets) return;
    batch = 0;
    first_token = call.offsets[sequence];
    length = call.offsets[sequence + 1] - first_token;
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
  int index, key_head, sequence;
  TokenRange tokens;  // empty at an index that no sequence uses

  DEVICE Segment(const Call<Config>& call, u32 task)
      : call(call),
        index(task / call.key_heads),
        key_head(task % call.key_heads),
        sequence(call.segment_index.sequence_at(call, index)),
        tokens(call, sequence) {
    const int segment = index - call.segment_index.first_of(call, sequence);
    const bool used = u32(segment) < u32(ceil_div(tokens.length, kSegment));
    tokens.first_token += used ? segment * kSegment : 0;
    tokens.length = used ? tokens.length - segment * kSegment : 0;
  }

  // The group of value heads that share this key head.
  DEVICE int group_size() const { return call.value_heads / call.key_heads; }
  DEVICE int head(int member) const {
    return call.cyclic_heads ? member * call.key_heads + key_head
                             : key_head * group_size() + member;
  }

  DEVICE KeySegment<Config>& keys() const {
    return call.key_segments[i64(index) * call.key_heads + key_head];
  }
  DEVICE ValueSegment<Config>& values(int member) const {
    return call.value_segments[i64(index) * call.value_heads + head(member)];
  }

  // A chunk's rows of one head.
  template <int kSize, class Element>
  DEVICE Rows<Element, kSize> rows(const View<Element, 4>& array, int head, int chunk) const {
    return {tokens.of(array, head).from(chunk * kChunk), tokens.length - chunk * kChunk};
  }
};

}  // namespace gdn::backward
