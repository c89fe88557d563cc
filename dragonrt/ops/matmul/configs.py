"""The matrix-product kernels' configurations."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import ClassVar, NamedTuple

from dragonrt.ops.matmul.params import (
    KEEP,
    SCALE_TERMS,
    STREAMED_MAPS,
    add_splits_call,
    apply_epilogue_call,
    product_call,
)
from dragonrt.runtime.config import Parameters, PdlConfig
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, INT8, DType
from dragonrt.runtime.params import TENSOR_MAP, Struct
from dragonrt.runtime.sizes import round_up

_UNLOADER_BYTES = 4 * 16 * 32


class Access(StrEnum):
    """As in kernels/matmul/loader.cuh."""

    VECTORS = "kVectors"
    ALONG_TERMS = "kAlongTerms"
    ALONG_ROWS = "kAlongRows"


class Types(NamedTuple):
    left: DType
    right: DType
    output: DType
    epilogue: Struct  # named "family::Name", and defined in kernels/family/epilogue.cuh
    limbs: int = 1  # the bfloat16 numbers that a float becomes where tensor cores cannot take it


class Box(NamedTuple):
    """What one TMA load takes of an operand: `lines` of `items` along its dense axis."""

    items: int
    lines: int
    by_rows: bool = False  # the dense axis is the rows, not the terms


@dataclass(frozen=True)
class Tiled(PdlConfig):
    """A block owns `rows` by `columns` of the result."""

    left: DType
    right: DType
    output: DType
    epilogue: Struct
    limbs: int
    rows: int
    columns: int

    @property
    def parameters(self) -> Parameters:
        return product_call(self.epilogue), *[TENSOR_MAP] * len(self.boxes)

    @property
    def step_terms(self) -> int:
        return 64 if self.left == INT8 else 32

    @property
    def resident(self) -> int:
        """The blocks that an SM holds at a time."""
        return 1

    @property
    def boxes(self) -> tuple[Box, ...]:
        """Of a and b, for the kernels that use TMA. Their blocks are persistent."""
        return ()


@dataclass(frozen=True)
class Loaded(Tiled):
    """Its threads load the operands themselves, so any strides will do."""

    left_access: Access
    right_access: Access
    resident_blocks: int

    @property
    def resident(self) -> int:
        return self.resident_blocks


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
        return 64 if self.left == INT8 else 16

    @property
    def shared_bytes(self) -> int:
        return 2 * 64 * (self.rows + self.columns + 8)


@dataclass(frozen=True)
class TiledMma(Loaded):
    template = "matmul/tiled_mma"

    @property
    def shared_bytes(self) -> int:
        lines = self.limbs * self.rows + (1 if self.right == INT8 else self.limbs) * self.columns
        return max(2 * 80 * lines, 8 * _UNLOADER_BYTES)


@dataclass(frozen=True)
class Staged(Tiled):
    """TMA loads its operands, each of which is dense along its terms or along its rows."""

    stages: int
    left_by_rows: bool
    right_by_rows: bool


@dataclass(frozen=True)
class TiledWgmma(Staged):
    template = "matmul/tiled_wgmma"

    @property
    def threads(self) -> int:
        return 2 * self.rows + (128 if self.columns == 256 else 32)

    @property
    def step_terms(self) -> int:
        return 128 // self.left.itemsize

    @cached_property
    def boxes(self) -> tuple[Box, ...]:
        sides = (self.rows, self.left_by_rows), (self.columns, self.right_by_rows)
        return tuple(
            Box(self.step_terms, 64 if transposed else n, transposed) for n, transposed in sides
        )

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * (128 * (self.rows + self.columns) + 16)
        return round_up(stages + self.rows // 16 * _UNLOADER_BYTES, 1024)


@dataclass(frozen=True)
class StreamedWgmma(Tiled):
    template = "matmul/streamed_wgmma"
    threads = 384
    shared_bytes = (3 * 4 + 4 * 4) * 64 * 128 + 1024
    most_terms: ClassVar[int] = 256
    right_by_rows: bool

    @property
    def parameters(self) -> Parameters:
        return product_call(self.epilogue), TENSOR_MAP, STREAMED_MAPS


@dataclass(frozen=True)
class MixedWgmma(Staged):
    template = "matmul/mixed_wgmma"

    @property
    def threads(self) -> int:
        return 2 * self.rows + 256

    @property
    def step_terms(self) -> int:
        return 64

    @property
    def boxes(self) -> tuple[Box, ...]:
        left = Box(128 // self.left.itemsize, 64, self.left_by_rows)
        return left, Box(64, 64, self.right_by_rows)

    @property
    def shared_bytes(self) -> int:
        raw = self.stages * 64 * (self.left.itemsize * self.rows + self.columns)
        converted = 2 * 128 * self.columns
        return raw + converted + self._last_bytes(self.stages * self.step_terms)

    def _last_bytes(self, scales: int) -> int:
        """The barriers, and so many scales if the terms have any."""
        return round_up(128 + 4 * scales * (self.epilogue is SCALE_TERMS), 1024)


@dataclass(frozen=True)
class MixedStrips(MixedWgmma):
    template = "matmul/mixed_strips"
    threads = 384
    most_terms: ClassVar[int] = 256

    @property
    def shared_bytes(self) -> int:
        operands = self.stages * 256 * self.rows + 2 * self.most_terms * self.columns
        return operands + self._last_bytes(self.most_terms)


@dataclass(frozen=True)
class Gram(Tiled):
    """The lower triangle of a a^T, for `columns` rows or a few less, and beside it a b^T."""

    template = "matmul/gram"
    threads = 384
    stages: int

    @property
    def parameters(self) -> Parameters:
        return super().parameters * 2

    @property
    def step_terms(self) -> int:
        return 64

    @property
    def boxes(self) -> tuple[Box, ...]:
        return (Box(64, 64),)

    @property
    def shared_bytes(self) -> int:
        return self.stages * 6 * 64 * 128 + 1024


GRAM = Gram(BFLOAT16, BFLOAT16, BFLOAT16, KEEP, limbs=1, rows=128, columns=512, stages=4)
GRAM_SECOND = Tiled(BFLOAT16, BFLOAT16, FLOAT32, KEEP, limbs=1, rows=128, columns=256)


@dataclass(frozen=True)
class AddSplits(PdlConfig):
    template = "matmul/add_splits"
    sum: DType
    output: DType
    epilogue: Struct

    @property
    def parameters(self) -> Parameters:
        return (add_splits_call(self.epilogue),)


@dataclass(frozen=True)
class AddSplitRows(AddSplits):
    template = "matmul/add_split_rows"
    threads_each: int  # of a row


@dataclass(frozen=True)
class ApplyEpilogue(PdlConfig):
    template = "matmul/apply_epilogue"
    element: DType
    epilogue: Struct

    @property
    def parameters(self) -> Parameters:
        return (apply_epilogue_call(self.epilogue),)
