"""The configurations of the kernels in kernels/rwkv8, and the pure function that picks them."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from dragonrt.ops.recurrent.configs import Finish, OneToken
from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.device import OverlappingConfig
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType

CHUNK = 16
SLAB = 32

_MOST_CHUNKS = 4
_VECTOR = 4 * SLAB


@dataclass(frozen=True)
class Combine(OverlappingConfig):
    template = "rwkv8/rwkv8_combine"
    element: DType
    part: DType


@dataclass(frozen=True)
class Sweep(Combine):
    most_patches: ClassVar[int] = 4
    operands: ClassVar[int]  # in shared memory, for each chunk
    vectors: ClassVar[int]
    reads_rows: ClassVar[bool]
    reads_columns: ClassVar[bool]
    planes: int
    patches: int  # of 32 columns
    chunks: int  # in a round
    whole: bool  # rows of the value and of the gradient are dense, aligned multiples of eight

    @property
    def threads(self) -> int:
        return 32 * (self.patches + self.chunks)

    @property
    def shared_bytes(self) -> int:
        block = 512 * self.planes
        scores, findings = 5 * block, self.patches * 4 * (SLAB + CHUNK) * (CHUNK + 4)
        reading = self.reads_rows * scores + self.reads_columns * findings
        chunk = 2 * block * self.operands + reading + self.vectors * _VECTOR
        return 2 * self.chunks * (chunk + _VECTOR)


@dataclass(frozen=True)
class Forward(Sweep):
    template = "rwkv8/rwkv8_forward"
    most_patches = 8
    operands, vectors, reads_rows, reads_columns = 2, 1, True, False


@dataclass(frozen=True)
class Recall(Sweep):
    template = "rwkv8/rwkv8_recall"
    operands, vectors, reads_rows, reads_columns = 1, 1, False, True


@dataclass(frozen=True)
class Reverse(Sweep):
    template = "rwkv8/rwkv8_reverse"
    operands, vectors, reads_rows, reads_columns = 3, 2, True, True

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + 4 * self.threads


@dataclass(frozen=True)
class Token(OneToken):
    template = "rwkv8/rwkv8_token"


@dataclass(frozen=True)
class TokenFinish(Finish):
    template = "rwkv8/rwkv8_token_finish"


Kind = TypeVar("Kind", bound=Sweep)


def most_columns(kind: type[Sweep], arch: Arch) -> int:
    """That a block can have."""
    patches = kind.most_patches if arch.features["mma"] else Sweep.most_patches
    fits = kind(FLOAT32, FLOAT32, 2, patches, 1, True).shared_bytes <= arch.shared_bytes
    return patches * (32 if fits else 16)


def configure(
    kind: type[Kind], arch: Arch, element: DType, columns: int, whole: bool, exact: bool = False
) -> Kind:
    """`exact` asks for float32's accuracy."""
    planes = 2
    if arch.features["mma"]:
        # The gradients are differences of nearly equal sums, so they need a plane more.
        planes = 1 if element == BFLOAT16 else 2
        planes += kind is not Forward and (exact or element == BFLOAT16)
    part = BFLOAT16 if element == BFLOAT16 else FLOAT32
    patches = ceil_div(min(columns, most_columns(kind, arch)), 32)
    config = kind(element, part, planes, patches, _MOST_CHUNKS, whole)
    while config.shared_bytes > arch.shared_bytes:
        config = dataclasses.replace(config, chunks=config.chunks // 2)
    return config
