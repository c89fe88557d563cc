"""One launch of a matrix-product kernel; kernels/matmul/product.cuh defines the product."""

import struct

from dragonrt.ops.matmul.configs import Shape, Tiled, TiledWgmma, without_broadcasts
from dragonrt.ops.sizes import round_up
from dragonrt.runtime.arrays import ALIGNMENT, Layout
from dragonrt.runtime.device import Device, TensorMapShape

MAX_SIZE = 2**31 - 1024  # kernels count rows, columns and terms in 32 bits

_CALL = struct.Struct("=Q5qQ5qQ5q8i")


def shape_of(a: Layout, b: Layout) -> Shape:
    return Shape(a.shape[0] * a.shape[1], a.shape[3], b.shape[3])


class Product:
    """a and b are [outer, inner, segment, row, term]; c is [split, outer, inner, row, column]."""

    def __init__(self, device: Device, config: Tiled, a: Layout, b: Layout, c: Layout) -> None:
        splits = c.shape[0]
        tiles = splits * shape_of(a, b).tiles(config.rows, config.columns)
        resident = isinstance(config, TiledWgmma)
        self._device = device
        self.launch = device.prepare(
            config, min(tiles, device.multiprocessors) if resident else tiles
        )
        self._strides = a.strides, b.strides, c.strides
        self._sizes = *a.shape[:4], b.shape[3], a.shape[4], splits, tiles
        self._maps = [_map_shape(a, config.rows), _map_shape(b, config.columns)] if resident else []

    def arguments(self, a: int, b: int, c: int, epilogue: bytes) -> list[bytes]:
        """For `launch`, from the arrays' addresses and the epilogue's structure."""
        a_strides, b_strides, c_strides = self._strides
        call = _CALL.pack(a, *a_strides, b, *b_strides, c, *c_strides, *self._sizes)
        maps = map(self._device.tensor_map, (a, b), self._maps)
        return [call + epilogue.ljust(round_up(max(len(epilogue), 1), 8), b"\0"), *maps]


def _map_shape(operand: Layout, box_rows: int) -> TensorMapShape:
    operand = without_broadcasts(operand)
    pairs = zip(operand.strides[:-1], operand.shape, strict=False)
    strides = [stride if n > 1 else ALIGNMENT for stride, n in pairs]
    item_bytes = operand.dtype.itemsize
    box = (128 // item_bytes, box_rows, 1, 1, 1)
    return TensorMapShape(item_bytes, operand.shape[::-1], tuple(strides[::-1]), box)
