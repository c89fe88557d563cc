"""The structures of kernels/common that several families pass."""

from dragonrt.runtime.dtypes import GPU_FLOATS
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I64, POINTER, I64s, Packed, Struct

_MAX_RANK = 8
BLOCK_ELEMENTS = 4096  # that a block of a flat kernel takes

ANY_FLOATS = Struct("common::AnyFloats", data=POINTER, stride=I64s(2), kind=I64)
FLAT = Struct(
    "common::Flat", data=POINTER, count=I64, rank=I64, size=I64s(_MAX_RANK), stride=I64s(_MAX_RANK)
)


def any_floats(x: Layout | None) -> Packed | None:
    """A vector or a matrix whose type the kernel learns at run time."""
    return x and ANY_FLOATS(data=x, stride=(*x.strides, 0)[:2], kind=GPU_FLOATS.index(x.dtype))


class Flat:
    """An array of any shape, to be read in C order. Axes that follow one another are merged."""

    def __init__(self, x: Layout) -> None:
        axes: list[tuple[int, int]] = []  # size and stride, innermost first
        for size, stride in zip(x.shape[::-1], x.strides[::-1], strict=True):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = axes[-1][0] * size, axes[-1][1]
            elif size > 1:
                axes.append((size, stride))
        if x.size <= 1:
            axes = [(1, x.dtype.itemsize)]
        if len(axes) > _MAX_RANK:
            raise ValueError(
                f"{x.name}: expected at most {_MAX_RANK} axes that cannot be merged, "
                f"got {len(axes)}"
            )
        sizes, strides = zip(*axes, *[(1, 0)] * (_MAX_RANK - len(axes)), strict=True)
        self.blocks = -(-x.size // BLOCK_ELEMENTS)
        self.dense = x.misalignment == 0 and len(axes) == 1 and strides[0] == x.dtype.itemsize
        self.packed = FLAT(data=x, count=x.size, rank=len(axes), size=sizes, stride=strides)
