"""The matrix-product kernels' configurations, and the pure functions that pick one."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from dragonrt.ops.sizes import ceil_div, round_up
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.arrays import Layout
from dragonrt.runtime.device import KernelConfig
from dragonrt.runtime.dtypes import INT8, DType

SKINNY_ROWS = 16
_UNLOADER_BYTES = 4 * 16 * 40


class Access(StrEnum):
    """As in kernels/matmul/loader.cuh."""

    VECTORS = "kVectors"
    ALONG_TERMS = "kAlongTerms"
    ALONG_ROWS = "kAlongRows"


class Types(NamedTuple):
    left: DType
    right: DType
    output: DType
    epilogue: str  # "family::Name", declared in kernels/family/epilogue.cuh


class Shape(NamedTuple):
    matrices: int
    rows: int
    columns: int

    def tiles(self, rows: int, columns: int) -> int:
        return self.matrices * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)


@dataclass(frozen=True)
class Tiled(KernelConfig):
    """A block owns `rows` by `columns` of the result."""

    overlaps = True
    left: DType
    right: DType
    output: DType
    epilogue: str
    rows: int
    columns: int

    @property
    def step_terms(self) -> int:
        return 64 // self.left.itemsize


@dataclass(frozen=True)
class Loaded(Tiled):
    """Its threads load the operands themselves, so any strides will do."""

    left_access: Access
    right_access: Access
    resident_blocks: int


@dataclass(frozen=True)
class Skinny(Loaded):
    template = "matmul/skinny"
    threads = 512

    @property
    def shared_bytes(self) -> int:
        return 4 * self.threads // 32 * self.rows * self.columns


@dataclass(frozen=True)
class TiledFma(Loaded):
    template = "matmul/tiled_fma"

    @property
    def step_terms(self) -> int:
        return 64 if self.left == self.right == INT8 else 16

    @property
    def shared_bytes(self) -> int:
        return 2 * 64 * (self.rows + self.columns + 8)


@dataclass(frozen=True)
class TiledMma(Loaded):
    template = "matmul/tiled_mma"

    @property
    def shared_bytes(self) -> int:
        return max(2 * 80 * (self.rows + self.columns), 8 * _UNLOADER_BYTES)


@dataclass(frozen=True)
class TiledWgmma(Tiled):
    template = "matmul/tiled_wgmma"
    stages: int

    @property
    def threads(self) -> int:
        return 2 * self.rows + 32

    @property
    def step_terms(self) -> int:
        return 128 // self.left.itemsize

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * (128 * (self.rows + self.columns) + 16)
        return round_up(stages + self.rows // 16 * _UNLOADER_BYTES, 1024)


def access(operand: Layout) -> Access:
    """`operand` ends in [row, term]."""
    if (
        without_broadcasts(operand).tileable
        and operand.shape[-1] * operand.dtype.itemsize % 16 == 0
    ):
        return Access.VECTORS
    by_row, by_term = map(abs, operand.strides[-2:])
    return Access.ALONG_ROWS if operand.shape[-2] > 1 and by_row < by_term else Access.ALONG_TERMS


def without_broadcasts(operand: Layout) -> Layout:
    """One entry of each leading axis whose stride is zero."""
    leading = (
        n if step else 1 for n, step in zip(operand.shape[:-2], operand.strides, strict=False)
    )
    return operand.view((*leading, *operand.shape[-2:]), operand.strides)


def tensor_core_kernel(
    arch: Arch, multiprocessors: int, types: Types, shape: Shape, a: Layout, b: Layout
) -> Tiled:
    """For operands of one type, 16-bit or int8."""
    if arch.features["wgmma"] and all(without_broadcasts(x).tileable for x in (a, b)):
        stages = {(128, 256): 4, (128, 128): 6, (64, 64): 6}
        tile = largest_tile(list(stages), shape, multiprocessors)
        return TiledWgmma(*types, *tile, stages[tile])
    return loaded_kernel(TiledMma, multiprocessors, types, shape, a, b)


def loaded_kernel(
    kind: type[Loaded], multiprocessors: int, types: Types, shape: Shape, a: Layout, b: Layout
) -> Loaded:
    accesses = access(a), access(b)
    tile = largest_tile([(128, 128), (64, 64)], shape, multiprocessors)
    return kind(*types, *tile, *accesses, _resident_blocks(*accesses))


def largest_tile(
    tiles: list[tuple[int, int]], shape: Shape, multiprocessors: int
) -> tuple[int, int]:
    """The first that is more than half used and still gives most multiprocessors work."""
    for rows, columns in tiles:
        used = 2 * shape.rows > rows and 2 * shape.columns > columns
        if used and 4 * shape.tiles(rows, columns) >= 3 * multiprocessors:
            return rows, columns
    return tiles[-1]


def matmul_kernel(arch: Arch, multiprocessors: int, types: Types, a: Layout, b: Layout) -> Tiled:
    """For one product of 16-bit operands."""
    shape = Shape(1, a.shape[-2], b.shape[-2])
    if shape.rows <= SKINNY_ROWS:
        rows, accesses = round_up(shape.rows, 8), (access(a), access(b))
        tuned = arch.features["mma"] and _resident_blocks(*accesses) == 2
        # Every block reads all of a, so with more rows it pays to have half as many blocks.
        tiles = [(1, 32), (1, 16)] if tuned and rows == 16 else [(1, 16)]
        _, columns = largest_tile(tiles, shape._replace(rows=1), multiprocessors)
        return Skinny(*types, rows, columns, *accesses, 2 if tuned and rows == 8 else 1)
    if arch.features["mma"]:
        return tensor_core_kernel(arch, multiprocessors, types, shape, a, b)
    return loaded_kernel(TiledFma, multiprocessors, types, shape, a, b)


def _resident_blocks(*accesses: Access) -> int:
    """Loads of single elements need the registers of two blocks."""
    return 2 if all(access == Access.VECTORS for access in accesses) else 1
