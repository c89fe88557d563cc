// What backward/ and kda/ share. Both cut a sequence into segments of four blocks of 16 tokens.
// Their scans leave a Slab for every 16 value columns of a segment, which makes the segments
// independent.
#pragma once

#include "common/pipeline.cuh"
#include "gdn/call.cuh"
#include "gdn/chunk_index.cuh"
#include "gdn/segments/tiles.cuh"

namespace gdn::segments {

using common::copy;
using common::make_pipeline;

constexpr int kChunk = 16, kChunks = 4, kSegment = kChunks * kChunk;

// A segment's lower triangle has a block for each pair of chunks with earlier <= later.
constexpr int kPairs = kChunks * (kChunks + 1) / 2;

DEVICE int pair_of(int later, int earlier) { return later * (later + 1) / 2 + earlier; }

DEVICE int later_of(int pair) {
  int later = 0;
  while (pair_of(later + 1, 0) <= pair) ++later;
  return later;
}

template <class Config>
constexpr int kKeyBlocks = ceil_div(Config::kKeySize, 16);
template <class Config>
constexpr int kValueBlocks = ceil_div(Config::kValueSize, 16);

// The rows of q and k are padded with zeros to a multiple of eight elements.
template <class Config>
constexpr int kPaddedKeySize = 8 * ceil_div(Config::kKeySize, 8);

// The factors that normalise 16 rows of q or k.
template <class Config, class KeyRows>
DEVICE RowValues inverse_norms(const KeyRows& rows) {
  Accumulator squares = {};
#pragma unroll 4
  for (int i = 0; i < kKeyBlocks<Config>; ++i) {
    const Accumulator x = rows.load(i);
    squares = plus(squares, times(x, x));
  }
  const RowValues sums = row_sums(squares);
  return {inverse_norm(sums.slot[0]), inverse_norm(sums.slot[1])};
}

template <class Config>
struct Slab {
  struct Tokens {
    Tile<Config> e[kChunks], z[kChunks];  // E, Z and dO as [token, value]
    RowTile<Config> grad[kChunks];
  } tokens;
  struct Checkpoints {
    Tile<Config> state, grad_state;  // S and dS as [value, key]
  } checkpoints[kKeyBlocks<Config>];
};

}  // namespace gdn::segments
