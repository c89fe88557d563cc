"""The structures that the GDN kernels share."""

from typing import NamedTuple

from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import F32, I32, I64, POINTER, Packed, Struct, View
from dragonrt.runtime.sizes import ceil_div

OFFSETS = Struct("gdn::Offsets", data=POINTER, stride=I64, bytes_each=I64)
CHUNK_INDEX = Struct("gdn::ChunkIndex", sequences=I32, count=I32)
CALL = Struct(
    "gdn::Call",
    q=View(4),
    k=View(4),
    v=View(4),
    g=View(3),
    beta=View(3),
    out=View(4),
    state_in=View(4),
    state_out=View(4),
    offsets=OFFSETS,
    tokens=I32,
    key_heads=I32,
    value_heads=I32,
    cyclic_heads=I32,
    scale=F32,
)


class Sequences(NamedTuple):
    """A call's sequences: its batch rows, or those that are packed into its one row."""

    number: int
    tokens: int  # of a row
    offsets: Packed | None

    @classmethod
    def of(cls, q: Layout, cu_seqlens: Layout | None) -> "Sequences":
        if cu_seqlens is None:
            return cls(q.shape[0], q.shape[1], None)
        stride, size = cu_seqlens.strides[0], cu_seqlens.dtype.itemsize
        offsets = OFFSETS(data=cu_seqlens, stride=stride, bytes_each=size)
        return cls(cu_seqlens.shape[0] - 1, q.shape[1], offsets)

    def chunks(self, chunk_tokens: int) -> int:
        """The indices of kernels/gdn/chunk_index.cuh: enough for any values of the offsets."""
        if self.offsets is None:
            return self.number * ceil_div(self.tokens, chunk_tokens)
        return self.number and self.tokens // chunk_tokens + self.number

    def chunk_index(self, chunk_tokens: int) -> Packed:
        return CHUNK_INDEX(sequences=self.number, count=self.chunks(chunk_tokens))
