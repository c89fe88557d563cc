"""A long sequence with all of its chunks at once.

kernels/recurrent/state_scan.cuh leaves the state at every chunk, and the chunks then need nothing
from one another. Matrix products have two batch axes and the heads take one, so a call is cut into
panels, whose other axis runs either over the chunks of one batch row or over the rows of one chunk.
"""

from collections.abc import Callable
from typing import NamedTuple

from dragonrt.ops.matmul import choose
from dragonrt.ops.recurrent.chunking import Ramp, chunk_length
from dragonrt.ops.recurrent.steps import Setting, Steps
from dragonrt.ops.script import Ref
from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.dtypes import BFLOAT16

_FEWEST_CHUNKS = 4


class Panel(NamedTuple):
    length: int  # of a whole chunk
    tokens: int  # of its own chunks
    first_chunk: int
    first_row: int
    matrices: int  # for each head
    along_chunks: bool

    def rows(self, x: Ref, heads: int | None = None) -> Ref:
        """Its share of [B,H,T,columns]."""
        x = x.shaped(x.shape[0], heads or x.shape[1], *x.shape[2:])
        shape = 0, *x.shape[:2], self.tokens, x.shape[3]
        strides = self.length * x.layout.strides[2], *x.layout.strides
        return self.states(x._replace(layout=x.layout.view(shape, strides)))

    def states(self, x: Ref) -> Ref:
        """Its share of [chunks,B,H,rows,columns]."""
        by_chunk, by_row, *rest = x.layout.strides
        offset = self.first_chunk * by_chunk + self.first_row * by_row
        strides = by_chunk if self.along_chunks else by_row, *rest
        layout = x.layout.view((self.matrices, *x.shape[2:]), strides, offset)
        return Ref(x.name, layout, x.offset + offset)


class Panels:
    def __init__(self, query: Ref, columns: int) -> None:
        batch, _, tokens, channels = query.shape
        self.length = length = chunk_length(tokens, channels, columns)
        self.chunks = ceil_div(tokens, length)
        self._query, self._columns = query, columns
        whole, rest = divmod(tokens, length)
        if whole > batch:
            self.all = [Panel(length, length, 0, row, whole, True) for row in range(batch)]
        else:
            self.all = [Panel(length, length, chunk, 0, batch, False) for chunk in range(whole)]
        self.all += [Panel(length, rest, whole, 0, batch, False)] if rest else []

    def serve(self, setting: Setting) -> bool:
        """Whether the scan can run, pays, and keeps scratch within twice the call's arrays."""
        *_, tokens, channels = self._query.shape
        return (
            setting.target.arch.features["wgmma"]
            and setting.element == BFLOAT16
            and choose.tileable(self._query.layout.batched())
            and self._columns % 8 == 0
            and self.chunks >= _FEWEST_CHUNKS
            and tokens <= setting.longest_sum
            and 2 * self._columns <= self.length <= channels // 4
        )

    def each(self, steps: Steps, write: Callable[[Steps, Panel], object]) -> None:
        """The panels run one after another, in the same scratch memory."""
        first = None
        for panel in self.all:
            inner = Steps(steps.setting, steps, first)
            write(inner, panel)
            steps.include(inner, {})
            first = first or inner

    def weigh(self, steps: Steps, x: Ref, out: Ref, ramp: Callable[[int], Ramp]) -> None:
        """Each chunk's rows, by the ramp for its number of tokens."""
        for panel in self.all:
            steps.weigh(panel.rows(x, out.shape[1]), panel.rows(out), ramp(panel.tokens))
