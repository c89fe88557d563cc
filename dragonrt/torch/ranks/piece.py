"""Where a rank's tokens lie among the sequences and the other ranks."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import torch

from dragonrt.torch.ranks.group import Group


class Piece:
    """Rank r has the tokens from `cuts[r]` to `cuts[r + 1]` of each batch row.

    `incoming` is the sequence that crosses the piece's first cut, and `outgoing` the one that
    crosses its last. Each is a range of the whole's tokens, and empty if there is none.
    `cu_seqlens` has the offsets within the piece, or is None where each row is one sequence.
    """

    def __init__(self, group: Group, cuts: Sequence[int], offsets: Sequence[int]) -> None:
        self.group, self.cuts = group, cuts
        self.start, self.stop = cuts[group.rank : group.rank + 2]
        self._offsets, tokens = offsets, self.stop - self.start
        self.incoming, self.outgoing = self.across(self.start), self.across(self.stop)
        # Empty sequences are left out, since each would get a state.
        own = sorted({min(max(offset - self.start, 0), tokens) for offset in offsets})
        own = own if len(own) > 1 else [0, 0]
        self.cu_seqlens = None if own == [0, tokens] else torch.tensor(own, device="cpu")
        self._other_sequences = len(own) - 2

    def across(self, cut: int) -> range:
        """The sequence that has tokens on both sides of a cut."""
        index = bisect_left(self._offsets, cut)
        if index == len(self._offsets) or self._offsets[index] == cut:
            return range(0)
        return range(*self._offsets[index - 1 : index + 1])

    def tokens_of(self, sequence: range) -> slice:
        """Within the piece."""
        return slice(
            max(sequence.start - self.start, 0), min(sequence.stop, self.stop) - self.start
        )

    @property
    def passes_on(self) -> bool:
        """Whether one sequence comes in and goes out."""
        return bool(self.incoming) and self.incoming == self.outgoing

    @property
    def earlier_ranks(self) -> range:
        """From the one where `incoming` begins."""
        return range(bisect_right(self.cuts, self.incoming.start) - 1, self.group.rank)

    @property
    def later_ranks(self) -> range:
        """Up to the one where `outgoing` ends."""
        return range(self.group.rank + 1, bisect_left(self.cuts, self.outgoing.stop))

    def for_sequences(self, x: torch.Tensor, last: bool = False) -> torch.Tensor:
        """[N,...], with x [B,...] for each row's first or last sequence, and otherwise zeros."""
        others = x.new_zeros(self._other_sequences, *x.shape[1:])
        return torch.cat([others, x] if last else [x, others])
