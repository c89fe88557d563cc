"""The host's side of kernels/gdn/chunk_index.cuh."""

from typing import NamedTuple

from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.arrays import Layout


class Places(NamedTuple):
    sequences: int
    total: int

    @classmethod
    def of(cls, q: Layout, packed_sequences: int | None, run_tokens: int) -> "Places":
        batch, tokens = q.shape[:2]
        if packed_sequences is None:
            return cls(batch, batch * ceil_div(tokens, run_tokens))
        return cls(packed_sequences, packed_sequences and tokens // run_tokens + packed_sequences)
