// Pieces of a sequence, which the scans on wgmma take as jobs of their own. ops/gdn/split.py has
// the order of the launches.
#pragma once

#include "gdn/call.cuh"

namespace gdn {

// Sequences are cut at multiples of this many tokens, where the backward pass has checkpoints.
constexpr int kGrain = 128;
// Places in a sequence are fractions of this, since the host may not know a packed one's length.
constexpr int kWhole = 1 << 16;

// The pieces of each sequence that one launch takes.
struct Pieces {
  int count;
  int begin, step, end;  // piece i starts at begin + i step, and the last one stops at `end`
  // When the launch finds transitions, S -> A S + B, each piece has a job for A, and the last so
  // many have another for B. Otherwise it is zero.
  int constants;
  // The bytes from one piece's state to the next piece's. If out_step is zero, only the piece that
  // ends the pass stores its state. A is stored where the state of head + value_heads would be.
  i64 in_step, out_step;

  DEVICE int begin_of(int piece) const { return begin + piece * step; }
  DEVICE int end_of(int piece) const { return piece == count - 1 ? end : begin_of(piece + 1); }
};

struct JobId {
  u32 sequence, head, piece;  // the jobs for B count as further pieces
};

// One head of one piece.
template <class Config, int kColumns, bool kTransitions>
struct PieceJob : Job<Config, kColumns> {
  const Pieces& pieces;
  int piece;
  int skipped = 0;      // the sequence's tokens before the job's
  bool is_linear_part;  // it finds A, by starting from the identity with V = 0

  // It has all of the sequence's tokens until `cut` is called.
  DEVICE PieceJob(const Call<Config>& call, const Pieces& pieces, JobId id, int first_column)
      : PieceJob::Job(call, id.sequence, id.head, first_column),
        pieces(pieces),
        piece(id.piece),
        is_linear_part(kTransitions && piece < pieces.count) {
    if (kTransitions && !is_linear_part) piece -= pieces.constants;
  }

  // The head varies fastest with the index.
  DEVICE static JobId id_of(const Call<Config>& call, const Pieces& pieces, u32 index) {
    const u32 each = pieces.count + (kTransitions ? pieces.constants : 0);
    const u32 earlier_pieces = index / call.value_heads;  // of all sequences
    return {earlier_pieces / each, index % call.value_heads, earlier_pieces % each};
  }

  DEVICE int tokens_before(u32 place) const {
    const u32 length = this->length;
    return min(u32(u64(common::ceil_div(length, kGrain)) * place / kWhole) * kGrain, length);
  }

  DEVICE void cut(int begin, int end) {
    skipped = tokens_before(begin);
    this->first_token += skipped;
    this->length = tokens_before(end) - skipped;
  }

  // The job's states, [key, value]. They are null for zeros, and when unwanted.
  DEVICE View<const float, 2> initial_state() const {
    const auto states = states_in(this->call, this->sequence);
    return own(states, this->head, piece * pieces.in_step, true);
  }

  DEVICE View<float, 2> final_state(bool reverse) const {
    const bool stores = pieces.out_step || piece == (reverse ? 0 : pieces.count - 1);
    const int head = this->head + is_linear_part * this->call.value_heads;
    return own(states_out(this->call, this->sequence), head, piece * pieces.out_step, stores);
  }

 private:
  template <class Float>
  DEVICE View<Float, 2> own(View<Float, 4> states, int head, i64 offset, bool exists) const {
    View<Float, 2> state = states[this->sequence][head];
    state.data = states.data && exists ? (Float*)((char*)state.data + offset) : nullptr;
    return state;
  }
};

}  // namespace gdn
