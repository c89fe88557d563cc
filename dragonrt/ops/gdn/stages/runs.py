"""Runs of tokens, for the kernels that take each token alone: kernels/gdn/layer/sequences.cuh."""

from typing import NamedTuple

from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.runtime.params import I32, POINTER, Packed, Struct
from dragonrt.runtime.sizes import ceil_div

SEQUENCES = Struct("gdn::Sequences", offsets=POINTER, count=I32, tokens=I32)
RUNS = Struct("gdn::Runs", sequences=SEQUENCES, length=I32, per_row=I32, count=I32)


def pack_sequences(sequences: Sequences) -> Packed:
    return SEQUENCES(offsets=sequences.offsets, count=sequences.number, tokens=sequences.tokens)


class Runs(NamedTuple):
    sequences: Sequences
    length: int

    @property
    def per_row(self) -> int:
        return ceil_div(self.sequences.tokens, self.length)

    @property
    def number(self) -> int:
        return self.sequences.batch * self.per_row

    def pack(self) -> Packed:
        sequences = pack_sequences(self.sequences)
        return RUNS(
            sequences=sequences, length=self.length, per_row=self.per_row, count=self.number
        )
