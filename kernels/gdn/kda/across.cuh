// Computes dq, dk and dg of gradients.cuh. A block owns a segment of one value head, and takes its
// channels Config::kChannelBlocks times 16 at a time. A warp has 16 tokens of 16 of those channels,
// and adds up three kinds of terms:
//
//  1. Those through S and dS, summed over the slabs.
//  2. Those between its tokens and another warp's, with a pivot at the end of the earlier block.
//  3. Those between two of its own tokens, level by level (decays.cuh), while the next checkpoints
//     arrive.
//
// A barrier before the first says that the slabs and the other warps' operands are there. One after
// the second passes on the paths that cross a whole block of tokens, and frees the slabs.
//
// A path whose decay was split at a pivot counts for the gates between its read and that pivot, and
// for those between its write and that pivot. So dg is the transpose of the sums in decays.cuh.
// It may overwrite g.
#pragma once

#include "gdn/kda/decays.cuh"
#include "gdn/kda/gradients.cuh"

namespace gdn::kda::across {

template <class Config>
constexpr int kThreads = 32 * kChunks * Config::kChannelBlocks;

template <class Config>
using Pairs = typename SavedSegment<Config>::Pairs;

// What a warp shares with the others that have the same channels.
template <class Config>
struct Shares {
  Tile<Config> query_in, key_in, key_out;  // decayed from the block's start, or to its end
  ColumnVector<16> decay;
  ColumnValues crossing[kChunks - 1][32];  // from each other warp: parts of the paths that cross
};

// The masks of each pivot. Fetching one takes fewer instructions and registers than making it.
template <class Config>
struct Masks {
  Stored<Mask<typename Config::GateBlock>> for_decays[kPivots];
  Stored<Mask<typename Config::Block>> for_paths[kPivots];

  DEVICE void make() {
#pragma unroll
    for (int pivot = 0; pivot < kPivots; ++pivot) {
      if (common::warp() != pivot % (kThreads<Config> / 32)) continue;
      for_decays[pivot].store(gates_between<typename Config::GateBlock>(pivot));
      for_paths[pivot].store(gates_between<typename Config::Block>(pivot, true));
    }
  }
};

// Where the arrays of 16 tokens lie. This waits in shared memory, for lack of registers.
template <class Config>
struct alignas(16) Arrays {
  using Element = typename Config::Element;
  using Gate = typename Config::Gate;

  Rows<const Element, kPaddedKeySize<Config>> q, k;
  Rows<const Gate, kPaddedKeySize<Config>> g;
  Rows<Element, Config::kKeySize> dq, dk;
  Rows<Gate, Config::kKeySize> dg;
  const SavedSegment<Config>* saved;
  KeyGradients<Config>* unfinished;

  DEVICE static Arrays of(const Segment<Config>& segment, const Scratch<Config>& scratch,
                          const Gradients<Config>& gradients, int j) {
    const auto result = [&](const auto& array) {
      return segment.template rows<Config::kKeySize>(segment.select(array, segment.head), j);
    };
    return {segment.rows(segment.q(), j),
            segment.rows(segment.k(), j),
            segment.rows(segment.g(), j),
            result(gradients.dq),
            result(gradients.dk),
            result(gradients.dg),
            scratch.saved + segment.entry,
            gradients.unfinished ? gradients.unfinished + segment.entry : nullptr};
  }

  struct Inputs {
    RowQuads<Element> q, k;
    RowQuads<Gate> g;
  };

  DEVICE Inputs fetch(int block) const { return {q.fetch(block), k.fetch(block), g.fetch(block)}; }
};

template <class Config>
struct Shared {
  struct {
    typename Slab<Config>::Tokens tokens;
    typename Slab<Config>::Checkpoints checkpoints[Config::kChannelBlocks];
  } slabs[Config::kSlabsAtOnce];
  Shares<Config> shares[Config::kChannelBlocks][kChunks];
  Staged<Config, Pairs<Config>> pairs;
  Masks<Config> masks;
  Arrays<Config> arrays[kChunks];
};

// The lane's part of the sum of each column.
DEVICE ColumnValues lane_sums(const Accumulator& block) {
  const float* x = block.value;
  return {x[0] + x[2], x[1] + x[3], x[4] + x[6], x[5] + x[7]};
}

// The sums over the slabs.
struct StateSums {
  Accumulator by_query, by_key, written;  // dO S^T, Z S^T and E dS^T
  // The diagonal of S dS^T, which crosses the entire segment, over a quarter of the slabs.
  ColumnValues through;
};

// A warp's work on 16 channels.
template <class Config>
class TokenBlock {
  using Block = typename Config::Block;

  const Pairs<Config>& pairs;
  Shares<Config> (&shares)[kChunks];
  const int own;
  const Accumulator q, k;
  const Gates<Config> gates;
  const Masks<Config>& masks = ptx::shared_memory<Shared<Config>>().masks;

 public:
  Accumulator dq, dk, dg;

  DEVICE TokenBlock(const Pairs<Config>& pairs, Shares<Config> (&shares)[kChunks], int own,
                    const Accumulator& q, const Accumulator& k, const Accumulator& g)
      : pairs(pairs), shares(shares), own(own), q(q), k(k), gates(g) {}

  DEVICE void share_operands() const {
    const Accumulator from_start = decays_to(kToStart);
    shares[own].query_in.store(Block::of(times(q, from_start)));
    shares[own].key_in.store(Block::of(times(k, from_start)));
    shares[own].key_out.store(Block::of(times(k, decays_to(kToEnd))));
    if (holds_last_token()) shares[own].decay.stored[lane() % 4] = at_last_token(from_start);
  }

  // The first two kinds of terms. It ends with a barrier.
  DEVICE void start_with_other_tokens(const StateSums& sums, const RowValues& beta, float scale) {
    const ColumnValues before = decay_of_blocks(0, own), after = decay_of_blocks(own + 1, kChunks);
    const ColumnValues whole = before * after * shares[own].decay.for_block(0);
    const ColumnValues through = whole * sums.through;
    dg = {};
    start_with_reads(through, scale_columns(sums.by_query, common::scaled(before, scale)),
                     scale_columns(scale_rows(sums.by_key, beta), common::scaled(before, -1.f)));
    add_writes(through, scale_columns(scale_rows(sums.written, beta), after));
    __syncthreads();
    ColumnValues parts = through;
#pragma unroll
    for (int n = 0; n < kChunks - 1; ++n) parts = parts + shares[own].crossing[n][lane()];
    const Accumulator crossing =
        make_block([&](int e) { return common::row_slot(e) ? 0.f : parts(e); });
    dg = product(common::ones_like(Block{}), Block::of(crossing).transposed(), dg);
  }

  DEVICE void add_own_tokens() {
    const RowValues a_diagonal = RowValues::load(pairs.a_diagonal + 16 * own);
    // Unrolled, ptxas starts more levels than it has registers for.
#pragma unroll 1
    for (int level = 0; level < kLevels - 1; ++level) add_level(level);
    add_level(kLevels - 1);
    dq = plus(dq, scale_rows(k, a_diagonal));
    dk = plus(dk, scale_rows(q, a_diagonal));
  }

 private:
  // The blocks are what this one's queries and keys read of S, decayed to the block's start.
  DEVICE void start_with_reads(const ColumnValues& through, Accumulator by_query,
                               Accumulator by_key) {
    const Accumulator from_start = decays_to(kToStart);
    const auto paths = [&] {
      return times(from_start, plus(times(q, by_query), times(k, by_key)));
    };
#pragma unroll 1
    for (int j = 0; j < own; ++j) {
      const Block a = pairs.a[own][j].fetch(), b = pairs.b[own][j].fetch();
      // The reads so far are of what was written before block j, and so cross it.
      shares[j].crossing[own - 1][lane()] = through + lane_sums(paths());
      const Block keys = shares[j].key_out.fetch_transposed();
      const ColumnValues between = decay_of_blocks(j + 1, own);
      by_query = plus(by_query, scale_columns(product(a, keys), between));
      by_key = plus(by_key, scale_columns(product(b, keys), between));
    }
    add_paths(paths(), kToStart);
    dq = times(from_start, by_query);
    dk = times(from_start, by_key);
  }

  // `written` is what dS reads of the block's keys, decayed back to the block's end.
  DEVICE void add_writes(const ColumnValues& through, Accumulator written) {
    const Accumulator to_end = decays_to(kToEnd), keys = times(k, to_end);
    const ColumnValues past_segment = through + lane_sums(times(keys, written));
#pragma unroll 1
    for (int j = own + 1; j < kChunks; ++j) {
      const Block a = pairs.a[own][j].fetch(), b = pairs.b[own][j].fetch();
      shares[j].crossing[own][lane()] = past_segment;
      const Accumulator reads = product(a, shares[j].query_in.fetch_transposed(),
                                        product(b, shares[j].key_in.fetch_transposed()));
      written = plus(written, scale_columns(reads, decay_of_blocks(own + 1, j)));
    }
    add_paths(times(keys, written), kToEnd);
    dk = plus(dk, times(to_end, written));
  }

  // One product with A + A^T serves the reads and the writes, as does one with B + B^T.
  DEVICE void add_level(int level) {
    const auto times_level = [&](const Tile<Config>& pairs, const Accumulator& rows) {
      const auto of_level = [&](int e) { return is_of_level(e, level); };
      return product(common::masked(pairs.fetch(), of_level), Block::of(rows).transposed());
    };
    const Accumulator factor = decays_to(level), keys = times(k, factor);
    const Accumulator by_b = times_level(pairs.b[own][own], keys), paths_by_b = times(keys, by_b);
    dk = plus(dk, times(factor, by_b));
    const Accumulator mixed = queries_after_pivot(q, keys, factor, level);
    const Accumulator by_a = times_level(pairs.a[own][own], mixed);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (is_after_pivot(e, level)) dq.value[e] += factor.value[e] * by_a.value[e];
      if (!is_after_pivot(e, level)) dk.value[e] += factor.value[e] * by_a.value[e];
    }
    add_paths(plus(times(mixed, by_a), paths_by_b), level);
  }

  DEVICE Accumulator decays_to(int pivot) const {
    return decays_of(gates.sums(masks.for_decays[pivot].fetch()));
  }

  DEVICE void add_paths(const Accumulator& paths, int pivot) {
    dg = product(masks.for_paths[pivot].fetch(), Block::of(paths).transposed(), dg);
  }

  DEVICE ColumnValues decay_of_blocks(int first, int end) const {
    ColumnValues decay = {1.f, 1.f, 1.f, 1.f};
#pragma unroll 1
    for (int j = first; j < end; ++j) decay = decay * shares[j].decay.for_block(0);
    return decay;
  }
};

// Brings the slabs into shared memory and sums over them. If they all fit, their tokens stay there.
template <class Config>
struct Slabs {
  static constexpr int kAtOnce = Config::kSlabsAtOnce;
  static constexpr bool kAllFit = kAtOnce == kValueBlocks<Config>;

  Shared<Config>& shared;
  const Arrays<Config>& arrays;

  DEVICE void start_tokens(int first) const {
    const Slab<Config>* source = arrays.saved->slabs;
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n)
      copy<kThreads<Config>>(shared.slabs[n].tokens, &source[first + n].tokens);
  }

  DEVICE void start(int first, int channel_block) const {
    if constexpr (!kAllFit) start_tokens(first);
    const Slab<Config>* source = arrays.saved->slabs;
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n)
      copy<kThreads<Config>>(shared.slabs[n].checkpoints,
                             source[first + n].checkpoints + channel_block);
    ptx::commit_copies();
  }

  // For token block j, and the part-th of the channel blocks. The first slabs have been started.
  DEVICE StateSums sum(int j, int channel_block, int part) const {
    StateSums sums = {};
#pragma unroll 1
    for (int first = 0; first < kValueBlocks<Config>; first += kAtOnce) {
      if (first > 0) __syncthreads(), start(first, channel_block);
      ptx::wait_copies<0>();
      __syncthreads();
#pragma unroll 2
      for (const auto& slab : shared.slabs) {
        const auto state = slab.checkpoints[part].state.fetch_transposed();
        const auto grad_state = slab.checkpoints[part].grad_state.fetch_transposed();
        sums = {product(slab.tokens.grad[j].fetch(), state, sums.by_query),
                product(slab.tokens.z[j].fetch(), state, sums.by_key),
                product(slab.tokens.e[j].fetch(), grad_state, sums.written), sums.through};
      }
      Accumulator through = {};
#pragma unroll 1
      for (int n = j; n < kAtOnce; n += kChunks) {
        const auto& own = shared.slabs[n].checkpoints[part];
        through = product(own.state.fetch_transposed(), own.grad_state.fetch_transposed(), through);
      }
      sums.through = sums.through + lane_sums(make_block([&](int e) {
                       return fragment_row(e) == fragment_column(e) ? through.value[e] : 0.f;
                     }));
    }
    return sums;
  }
};

template <class Config>
DEVICE void run(const Call<Config>& call, const Scratch<Config>& scratch,
                const Gradients<Config>& gradients) {
  using Block = typename Config::Block;
  constexpr int kEach = Config::kChannelBlocks, kSteps = ceil_div(kKeyBlocks<Config>, kEach);
  // A step's first channel block. If they do not divide evenly, the last step repeats some.
  const auto first_at = [](int step) {
    return kKeyBlocks<Config> % kEach ? min(step * kEach, kKeyBlocks<Config> - kEach)
                                      : step * kEach;
  };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Segment<Config> segment(call, scratch, blockIdx.x / call.value_heads,
                                blockIdx.x % call.value_heads);
  if (segment.length == 0) return;
  auto& shared = ptx::shared_memory<Shared<Config>>();
  const u32 warp = common::warp(), j = warp % kChunks, part = warp / kChunks;
  const auto found = Arrays<Config>::of(segment, scratch, gradients, j);
  auto inputs = found.fetch(part);
  const Betas betas = segment.betas(j);
  const Pairs<Config>* pairs = &found.saved->pairs;
  if constexpr (kStagesOperands<Config>) {
    copy<kThreads<Config>>(shared.pairs, pairs);
    pairs = &shared.pairs;
  }
  if constexpr (Slabs<Config>::kAllFit) Slabs<Config>{shared, found}.start_tokens(0);
  Slabs<Config>{shared, found}.start(0, 0);
  if (part == 0 && lane() == 0) shared.arrays[j] = found;
  shared.masks.make();
  __syncthreads();

  const Arrays<Config>& arrays = shared.arrays[j];
  const Slabs<Config> slabs{shared, arrays};
  const auto normalized = [&](const Accumulator& x, const float* scales) {
    return Config::kNormalize ? scale_rows(x, RowValues::load(scales + 16 * j)) : x;
  };
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    TokenBlock<Config> block(
        *pairs, shared.shares[part], j, normalized(inputs.q.widened(), arrays.saved->query_scale),
        normalized(inputs.k.widened(), arrays.saved->key_scale), inputs.g.widened());
    block.share_operands();
    block.start_with_other_tokens(slabs.sum(j, first_at(step), part), betas.by_row(), call.scale);
    if (step + 1 < kSteps) slabs.start(0, first_at(step + 1));
    block.add_own_tokens();
    if (step + 1 < kSteps) inputs = arrays.fetch(first_at(step + 1) + part);

    const int i = first_at(step) + part;
    // A repeated block may have read dg in place of g.
    if (kKeyBlocks<Config> % kEach && i < step * kEach) continue;
    arrays.dg.store(i, block.dg);
    if (arrays.unfinished) {
      arrays.unfinished->dq[j][i].store(Block::of(block.dq));
      arrays.unfinished->dk[j][i].store(Block::of(block.dk));
    } else {
      arrays.dq.store(i, block.dq);
      arrays.dk.store(i, block.dk);
    }
  }
}

}  // namespace gdn::kda::across
