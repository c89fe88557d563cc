"""The launch of kernels/gdn/pool/copy_slots.cuh."""

from dataclasses import dataclass

from dragonrt.ops.gdn.slots import SLOTS, slots_in
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

_BLOCK_QUADS = 2048
_CALL = Struct(
    "gdn::copy_slots::Call",
    source=View(4),
    target=View(4),
    sources=SLOTS,
    targets=SLOTS,
    **dict.fromkeys(("heads", "rows", "columns", "blocks_across", "skips_zeros"), I32),
)


@dataclass(frozen=True)
class CopySlots(PdlConfig):
    template = "gdn/pool/copy_slots"
    parameters = (_CALL,)
    source: DType
    target: DType


def copy_slots(
    script: Script,
    source: Layout | None,
    target: Layout,
    sources: Layout | None = None,
    targets: Layout | None = None,
    skips_zeros: bool = False,
) -> None:
    """Arrays [slots,rows,columns] or [slots,heads,rows,columns]. No source means zeros."""
    if len(target.shape) == 3:
        source, target = source and source.with_axis(1), target.with_axis(1)
    # Neighbouring threads follow the pool's dense axis.
    by_row, by_column = map(abs, (source if source and sources else target).strides[2:])
    if by_row < by_column:
        source, target = source and source.transposed(), target.transposed()
    count, (heads, rows, columns) = (sources or targets or target).shape[0], target.shape[1:]
    across = ceil_div(rows * ceil_div(columns, 4), _BLOCK_QUADS)
    call = _CALL(
        source=source,
        target=target,
        sources=source and slots_in(source, sources),
        targets=slots_in(target, targets),
        heads=heads,
        rows=rows,
        columns=columns,
        blocks_across=across,
        skips_zeros=skips_zeros,
    )
    script.launch(CopySlots((source or target).dtype, target.dtype), count * heads * across, call)
