"""The launches of a matrix product; kernels/matmul/product.cuh defines it."""

import dataclasses
import struct

from dragonrt.ops.matmul.choose import Operands, without_broadcasts
from dragonrt.ops.matmul.configs import AddSplits, Box, Tiled
from dragonrt.ops.sizes import ceil_div, round_up
from dragonrt.runtime.arrays import ALIGNMENT, Layout, dense_layout
from dragonrt.runtime.device import Device, TensorMapShape
from dragonrt.runtime.dtypes import FLOAT32, INT8, INT32

MAX_SIZE = 2**31 - 4096  # kernels count rows, columns, terms and tiles in 32 bits

_CALL = struct.Struct("=Q5qQ5qQ5q8i")
_ADD_CALL = struct.Struct("=Q5qQ4q5i4x")


class Product:
    """One launch. c is [split, outer, inner, row, column]."""

    def __init__(self, device: Device, config: Tiled, x: Operands, c: Layout) -> None:
        a, b, splits = x.a, x.b, c.shape[0]
        tiles = splits * x.tiles(config.rows, config.columns)
        self._sizes = *a.shape[:4], b.shape[3], a.shape[4], splits, tiles
        if max(self._sizes) > MAX_SIZE:
            raise ValueError(f"expected sizes up to {MAX_SIZE}, got a product of {self._sizes[:6]}")
        self._device = device
        blocks = min(tiles, device.multiprocessors) if config.boxes else tiles
        self.launch = device.prepare(config, blocks)
        self._strides = a.strides, b.strides, c.strides
        self._maps = list(map(_map_shape, (a, b), config.boxes))

    def arguments(self, a: int, b: int, c: int, epilogue: bytes) -> list[bytes]:
        """For `launch`, from the arrays' addresses and the epilogue's structure."""
        a_strides, b_strides, c_strides = self._strides
        call = _CALL.pack(a, *a_strides, b, *b_strides, c, *c_strides, *self._sizes)
        return [call + epilogue, *map(self._device.tensor_map, (a, b), self._maps)]


def split_count(config: Tiled, x: Operands, multiprocessors: int, longest_sum: int) -> int:
    """To fill the card, and so that no accumulator takes more than `longest_sum` terms."""
    steps = x.a.shape[2] * ceil_div(x.a.shape[4], config.step_terms)
    needed = ceil_div(steps, longest_sum // config.step_terms)
    places = multiprocessors * config.resident
    return max(needed, x.splits(config.rows, config.columns, places))


def split_kernels(config: Tiled) -> tuple[Tiled, AddSplits]:
    """The kernel that stores a split product's parts, and the one that adds them up."""
    sums = INT32 if config.left == INT8 else FLOAT32
    parts = dataclasses.replace(config, output=sums, epilogue="matmul::Keep")
    return parts, AddSplits(sums, config.output, config.epilogue)


class SplitProduct:
    """A product whose sum may be cut into parts, kept in scratch memory. c has no split axis."""

    def __init__(self, device: Device, config: Tiled, x: Operands, c: Layout, splits: int) -> None:
        self._device = device
        self._parts = None
        if splits == 1:
            self._product = Product(device, config, x, c.batched())
            return
        # The parts lie the way c does, so that adding them reads and writes whole lines.
        transposed = c.strides[2] < c.strides[3]
        self._c = c = c.transposed() if transposed else c
        first, second = split_kernels(config)
        self._parts = dense_layout(
            device, (splits, *c.shape[:3], round_up(c.shape[3], 4)), first.output
        )
        self._product = Product(
            device, first, x, self._parts.transposed() if transposed else self._parts
        )
        self._add = device.prepare(second, ceil_div(self._parts.size // splits, 4 * second.threads))

    def enqueue(self, stream: int, a: int, b: int, c: int, epilogue: bytes) -> None:
        if self._parts is None:
            self._product.launch(stream, *self._product.arguments(a, b, c, epilogue))
            return
        parts = self._device.empty(self._parts)
        self._product.launch(stream, *self._product.arguments(a, b, parts.address, bytes(8)))
        views = parts.address, *self._parts.strides, c, *self._c.strides
        self._add(stream, _ADD_CALL.pack(*views, self._parts.shape[0], *self._c.shape) + epilogue)


def _map_shape(operand: Layout, box: Box) -> TensorMapShape:
    operand = without_broadcasts(operand.transposed() if box.by_rows else operand)
    pairs = zip(operand.strides[:-1], operand.shape, strict=False)
    strides = [stride if n > 1 else ALIGNMENT for stride, n in pairs]
    sizes, extent = operand.shape[::-1], (box.items, box.lines, 1, 1, 1)
    return TensorMapShape(operand.dtype.itemsize, sizes, tuple(strides[::-1]), extent)
