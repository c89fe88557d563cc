"""An array as kernels/common/flat.cuh takes it."""

import struct

from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.arrays import Layout

SPAN = 4096
_MAX_RANK = 8


class Flat:
    def __init__(self, name: str, layout: Layout) -> None:
        axes: list[tuple[int, int]] = []  # size and stride, innermost first
        for size, stride in reversed(list(zip(layout.shape, layout.strides, strict=True))):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = axes[-1][0] * size, axes[-1][1]
            elif size > 1:
                axes.append((size, stride))
        if layout.size <= 1:
            axes = [(1, layout.dtype.itemsize)]
        if len(axes) > _MAX_RANK:
            raise ValueError(
                f"{name}: expected at most {_MAX_RANK} axes that cannot be merged, got {len(axes)}"
            )
        self.count = layout.size
        self.spans = ceil_div(layout.size, SPAN)
        self.dense = layout.misalignment == 0 and [s for _, s in axes] == [layout.dtype.itemsize]
        sizes, strides = zip(*axes, *[(1, 0)] * (_MAX_RANK - len(axes)), strict=True)
        self.axes = struct.pack(f"={2 + 2 * _MAX_RANK}q", self.count, len(axes), *sizes, *strides)

    def pack(self, address: int) -> bytes:
        return struct.pack("=Q", address) + self.axes
