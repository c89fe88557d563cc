// The chunk form for a decay by channel (Kimi's KDA), exact for any g <= 0. Let c be the running
// sum of g within a chunk, S the state before it, and * the product channel by channel:
//
//     N[t,s] = (k_t * e^(c_t - c_s)) . k_s  (s < t)            G = -(I + N beta)^-1 N
//     P[t,s] = scale (q_t * e^(c_t - c_s)) . k_s  (s <= t)
//     Kin = -K * e^c          Qin = scale Q * e^c              Kout = K * e^(c_last - c)
//
//     E = (I + G beta) (V + Kin S)              O  = Qin S + P beta E
//                                               S  = e^c_last * S + Kout^T beta E
//     Z = (I + G^T beta) (P^T dO + Kout dS)     dS = e^c_last * dS + Qin^T dO + Kin^T beta Z
//
// The rows of E and Z are the token loop's v - k^T S and k^T dS. The decay lies inside the sums
// over the channels, so it has to go into the operands. decays.cuh does that with no factor
// above 1.
//
//     prepare.cuh     the first three lines, for all chunks in parallel
//     scan.cuh        the rest, in chunks of 16 tokens, for any card and head size
//     scan_sm90.cuh   the same on wgmma and TMA, in chunks of 64, for bfloat16 heads of 128
//     gradients.cuh   what the backward pass makes of E, Z, S and dS
//
// Sums, the states, and E and Z within a scan are float32. Every operand of a product is rounded to
// a Config::Block (common/block.cuh): one bfloat16 limb for bfloat16 rows, and otherwise two. A
// Half would not do, since decayed operands leave its range.
//
// The rows of q, k, v, g and dO are dense, 16-byte aligned, and padded with zeros to a multiple of
// eight elements.
#pragma once

#include "gdn/segments/segment.cuh"

#if DRAGONRT_ARCH == 90
#include "gdn/kda/squares.cuh"
#endif

namespace gdn::kda {

using namespace segments;

using common::ColumnValues;
using common::ColumnVector;

enum class Pass {
  kOutput,       // forwards, for O
  kErrors,       // forwards, for E and the checkpoints of S
  kReverse,      // backwards, for Z, dV = beta Z, and the checkpoints of dS
  kTransitions,  // forwards, for what a piece of a split sequence does to the state
};

template <Pass kPass>
constexpr bool kReadsQueries = kPass == Pass::kOutput || kPass == Pass::kReverse;

// A matrix with a row for each token of a chunk, which has kTokenBlocks blocks of 16 tokens.
template <class Config, int kColumnBlocks, int kTokenBlocks = Config::kTokenBlocks>
struct ChunkMatrix {
  static_assert(kTokenBlocks == 1);
  Tile<Config> tiles[kColumnBlocks];

  DEVICE void store(int, int i, const typename Config::Block& block) { tiles[i].store(block); }
};

#if DRAGONRT_ARCH == 90
template <class Config, int kColumnBlocks>
struct ChunkMatrix<Config, kColumnBlocks, kChunks> : SquareColumns<kColumnBlocks> {};
#endif

// What a scan needs of a chunk of one value head. Tokens past the end are zeros. The blocks of G
// and P above the diagonal are neither written nor read.
template <class Config>
struct PreparedChunk {
  ChunkMatrix<Config, Config::kTokenBlocks> g;
  ChunkMatrix<Config, kKeyBlocks<Config>> key_in, key_out;
  ColumnVector<16 * kKeyBlocks<Config>> decay;  // e^c_last
  ColumnVector<16 * Config::kTokenBlocks> beta;
  // These come last, because only the passes that read queries load them.
  ChunkMatrix<Config, kKeyBlocks<Config>> query_in;
  ChunkMatrix<Config, Config::kTokenBlocks> p;

  template <Pass kPass>
  static constexpr int kUnusedBytes = kReadsQueries<kPass> ? 0 : sizeof(query_in) + sizeof(p);
};

// Multiply-adds take far longer than their loads, and the oldest cards have little shared memory.
// So they read their larger operands straight from device memory.
template <class Config>
constexpr bool kStagesOperands = !kSame<typename Config::Block, common::FloatBlock>;
template <class Config, class Operands>
using Staged = Choose<kStagesOperands<Config>, Operands, common::Quad>;

// What the kernels of the backward pass leave each other for a segment of one value head.
template <class Config>
struct SavedSegment {
  Slab<Config> slabs[kValueBlocks<Config>];
  struct Pairs {
    Tile<Config> a[kChunks][kChunks], b[kChunks][kChunks];  // A + A^T and B + B^T of gradients.cuh
    float a_diagonal[kSegment];
  } pairs;
  float query_scale[kSegment], key_scale[kSegment];  // the normalising factors
};

template <class Config>
struct Scratch {
  static constexpr int kChunksEach = kChunks / Config::kTokenBlocks;

  PreparedChunk<Config> (*prepared)[kChunksEach];  // [segment index, value head]
  SavedSegment<Config>* saved;                     // likewise; null in the forward pass
  ChunkIndex<kSegment> segment_index;

  // The entry of a job's first segment. Each later one is call.value_heads further on.
  template <class AnyJob>
  DEVICE i64 first_entry(const AnyJob& job) const {
    return i64(segment_index.first_of(job.call, job.sequence)) * job.call.value_heads + job.head;
  }
};

// The calls of a scanning kernel. The backward pass has a second one, for Pass::kReverse, whose v
// is dO, whose output is dV, and whose states are gradients.
template <class Config>
struct Scans {
  Call<Config> calls[Config::kBackward ? 2 : 1];
};

template <Pass kPass>
struct PassTag {
  static constexpr Pass kValue = kPass;
};

// Calls scan(tag of the block's pass, its call, the block's index within that pass). The first
// blocks of a backward grid run in reverse, which takes longer and so should start first.
template <class Config, class Scan>
DEVICE void run_own_pass(const Scans<Config>& scans, u32 reverse_blocks, Scan scan) {
  if constexpr (!Config::kBackward) {
    scan(PassTag<Pass::kOutput>{}, scans.calls[0], blockIdx.x);
  } else if (blockIdx.x < reverse_blocks) {
    scan(PassTag<Pass::kReverse>{}, scans.calls[1], blockIdx.x);
  } else {
    scan(PassTag<Pass::kErrors>{}, scans.calls[0], blockIdx.x - reverse_blocks);
  }
}

// Those of a block of 16 tokens, one to a lane. They are zero past the end.
struct Betas {
  float own;

  DEVICE RowValues by_row() const { return {of(fragment_row(0)), of(fragment_row(2))}; }
  DEVICE ColumnValues by_column() const {
    return {of(fragment_column(0)), of(fragment_column(1)), of(fragment_column(4)),
            of(fragment_column(5))};
  }
  DEVICE float of(int t) const { return __shfl_sync(common::kAllLanes, own, t); }
};

// One segment of one value head. Its views start at the segment's first token, and its length is
// zero at an index that no sequence uses.
template <class Config>
struct Segment : Job<Config, Config::kValueSize> {
  const i64 entry;

  DEVICE Segment(const Call<Config>& call, const Scratch<Config>& scratch, int index, int head)
      : Segment::Job(call, scratch.segment_index.sequence_at(call, index), head, 0),
        entry(i64(index) * call.value_heads + head) {
    const int segment = index - scratch.segment_index.first_of(call, this->sequence);
    const bool used = u32(segment) < u32(ceil_div(this->length, kSegment));
    this->first_token += used ? segment * kSegment : 0;
    this->length = used ? this->length - segment * kSegment : 0;
  }

  // Block j of the segment's tokens.
  template <int kSize = kPaddedKeySize<Config>, class Element>
  DEVICE Rows<Element, kSize> rows(View<Element, 2> array, int j) const {
    return {array.from(16 * j), this->length - 16 * j};
  }

  DEVICE Betas betas(int j) const {
    return {this->beta().load_padded(16 * j + lane() % 16, this->length)};
  }
};

}  // namespace gdn::kda
