"""A long sequence with all of its chunks at once.

kernels/recurrent/state_scan.cuh leaves the state at every chunk, and the chunks then need nothing
from one another. Matrix products have two batch axes and the heads take one, so a call is cut into
panels, whose other axis runs either over the chunks of one batch row or over the rows of one chunk.
"""

from collections.abc import Callable
from typing import NamedTuple

from dragonrt.ops.matmul import choose
from dragonrt.ops.recurrent.chunking import Ramp, chunk_length
from dragonrt.ops.recurrent.steps import Steps
from dragonrt.runtime.dtypes import BFLOAT16
from dragonrt.runtime.layout import Layout, Shape
from dragonrt.runtime.sizes import ceil_div

_FEWEST_CHUNKS = 4


class Panel(NamedTuple):
    length: int  # of a full chunk
    tokens: int  # of its own chunks
    first_chunk: int
    first_row: int
    matrices: int  # for each head
    along_chunks: bool

    def rows(self, x: Layout, heads: int | None = None) -> Layout:
        """Its share of [B,H,T,columns]."""
        batch, own_heads, tokens, columns = x.shape
        by_row, by_head, by_token, by_column = x.shaped(batch, own_heads, tokens, columns).strides
        shape = heads or own_heads, self.tokens, columns
        return self._share(x, shape, self.length * by_token, by_row, by_head, by_token, by_column)

    def states(self, x: Layout) -> Layout:
        """Its share of [chunks,B,H,rows,columns]."""
        return self._share(x, x.shape[2:], *x.strides)

    def _share(self, x: Layout, shape: Shape, by_chunk: int, by_row: int, *rest: int) -> Layout:
        offset = self.first_chunk * by_chunk + self.first_row * by_row
        strides = by_chunk if self.along_chunks else by_row, *rest
        return x.view((self.matrices, *shape), strides, offset)


class Panels:
    def __init__(self, query: Layout, columns: int) -> None:
        batch, _, tokens, channels = query.shape
        self.length = length = chunk_length(tokens, channels, columns)
        self.chunks = ceil_div(tokens, length)
        self._query, self._columns = query, columns
        full, rest = divmod(tokens, length)
        if full > batch:
            self.all = [Panel(length, length, 0, row, full, True) for row in range(batch)]
        else:
            self.all = [Panel(length, length, chunk, 0, batch, False) for chunk in range(full)]
        self.all += [Panel(length, rest, full, 0, batch, False)] if rest else []

    def serve(self, steps: Steps) -> bool:
        """Whether the scan can run, pays, and keeps scratch within twice the call's arrays."""
        (*_, tokens, channels), setting = self._query.shape, steps.setting
        return (
            steps.script.target.arch.features["wgmma"]
            and setting.element == BFLOAT16
            and choose.tileable(self._query.batched())
            and self._columns % 8 == 0
            and self.chunks >= _FEWEST_CHUNKS
            and tokens <= setting.longest_sum
            and 2 * self._columns <= self.length <= channels // 4
        )

    def each(self, steps: Steps, write: Callable[[Steps, Panel], object]) -> None:
        """The panels run one after another, in the same scratch memory."""
        first = None
        for panel in self.all:
            inner = steps.nested(first)
            write(inner, panel)
            steps.script.include(inner.script)
            first = first or inner

    def weigh(self, steps: Steps, x: Layout, out: Layout, ramp: Callable[[int], Ramp]) -> None:
        """Each chunk's rows, by the ramp for its number of tokens."""
        for panel in self.all:
            steps.weigh(panel.rows(x, out.shape[1]), panel.rows(out), ramp(panel.tokens))
