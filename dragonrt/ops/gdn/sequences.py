"""A call's sequences: its batch rows, or those that are packed into its one row."""

from dataclasses import dataclass
from typing import NamedTuple

from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import INT32
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, POINTER, Packed, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

CHUNK_INDEX = Struct("gdn::ChunkIndex", sequences=I32, count=I32)

_RESULTS = [f"results[{i}]" for i in range(5)]
_RESULT = Struct("gdn::read_offsets::Result", rows=View(3), heads=I32, channels=I32, bytes_each=I32)
_READ_OFFSETS = Struct(
    "gdn::read_offsets::Call",
    given=View(1),
    offsets=POINTER,
    **dict.fromkeys(_RESULTS, _RESULT),
    bytes_each=I32,
    sequences=I32,
    tokens=I32,
)


class Sequences(NamedTuple):
    number: int
    tokens: int  # of a row
    offsets: Layout | None = None  # dense int32, in order and within the tokens

    @property
    def batch(self) -> int:
        return self.number if self.offsets is None else 1

    def chunks(self, chunk_tokens: int) -> int:
        """The indices of kernels/gdn/chunk_index.cuh: enough for any values of the offsets."""
        if self.offsets is None:
            return self.number * ceil_div(self.tokens, chunk_tokens)
        return self.number and self.tokens // chunk_tokens + self.number

    def chunk_index(self, chunk_tokens: int) -> Packed:
        return CHUNK_INDEX(sequences=self.number, count=self.chunks(chunk_tokens))


@dataclass(frozen=True)
class ReadOffsets(PdlConfig):
    template = "gdn/read_offsets"
    parameters = (_READ_OFFSETS,)
    shared_bytes = 4 * 8


def find_sequences(script: Script, cu_seqlens: Layout | None, *results: Layout) -> Sequences:
    """Also zeroes the tokens outside every sequence in `results`, [B,T,H,size] or [B,T,H]."""
    batch, tokens = results[0].shape[:2]
    if cu_seqlens is None:
        return Sequences(batch, tokens)
    sequences = Sequences(cu_seqlens.shape[0] - 1, tokens, script.scratch(INT32, *cu_seqlens.shape))
    zeroed = dict.fromkeys(_RESULTS) | dict(zip(_RESULTS, map(_result, results), strict=False))
    call = _READ_OFFSETS(
        given=cu_seqlens,
        offsets=sequences.offsets,
        **zeroed,
        bytes_each=cu_seqlens.dtype.itemsize,
        sequences=sequences.number,
        tokens=tokens,
    )
    script.launch(ReadOffsets(), max(1, min(tokens, 2 * script.target.sm_count)), call)
    return sequences


def _result(x: Layout) -> Packed:
    rows = x.view((*x.shape[1:], 1)[:3], (*x.strides[1:], 0)[:3])
    _, heads, channels = rows.shape
    return _RESULT(rows=rows, heads=heads, channels=channels, bytes_each=x.dtype.itemsize)
