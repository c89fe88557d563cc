"""The configurations of the kernels in kernels/rwkv8, and the pure function that picks them."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

from dragonrt.ops.recurrent.configs import Finish, OneToken
from dragonrt.ops.rwkv8 import params
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.config import Parameters, PdlConfig
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType
from dragonrt.runtime.sizes import ceil_div

CHUNK = 16
SLAB = 32

_VECTOR = 4 * SLAB


@dataclass(frozen=True)
class Combine(PdlConfig):
    template = "rwkv8/rwkv8_combine"
    parameters: ClassVar[Parameters] = (params.COMBINE,)
    element: DType
    part: DType


@dataclass(frozen=True)
class Sweep(Combine):
    most_patches: ClassVar[int] = 4
    operands: ClassVar[int]  # in shared memory, for each chunk
    vectors: ClassVar[int]  # its other floats, in 32s
    reads_rows: ClassVar[bool]
    column_reads: ClassVar[int]  # blocks for each patch
    arrays: ClassVar[int]  # whose rows the column warps read
    limbs: int
    row_limbs: int
    patches: int  # of 32 columns
    chunks: int  # in a round
    vectorized: bool  # rows of the value and of the gradient are dense, aligned multiples of eight
    stages: int  # steps by which their copies run ahead

    @property
    def threads(self) -> int:
        return 32 * (self.patches + self.chunks)

    @property
    def shared_bytes(self) -> int:
        block = 512 * self.limbs
        scores = (self.row_limbs * 5 if self.row_limbs > 1 else 9) * 512
        reading = self.reads_rows * scores + self.column_reads * self.patches * 1024
        chunk = 2 * block * self.operands + reading + self.vectors * _VECTOR
        stage = self.arrays * self.patches * CHUNK * 32 * self.element.itemsize
        queries = self.chunks * CHUNK * SLAB * self.element.itemsize
        staged = self.stages * stage + queries if self.stages else 32
        return 2 * self.chunks * (chunk + _VECTOR) + staged


@dataclass(frozen=True)
class Forward(Sweep):
    template = "rwkv8/rwkv8_forward"
    parameters = (params.FORWARD,)
    most_patches = 8
    arrays, operands, vectors, reads_rows, column_reads = 1, 2, 1, True, 0


@dataclass(frozen=True)
class Recall(Sweep):
    template = "rwkv8/rwkv8_recall"
    parameters = (params.RECALL,)
    arrays, operands, vectors, reads_rows, column_reads = 2, 1, 1, False, 3


@dataclass(frozen=True)
class Reverse(Sweep):
    template = "rwkv8/rwkv8_reverse"
    parameters = (params.REVERSE,)
    arrays, operands, vectors, reads_rows, column_reads = 2, 3, 27, True, 2

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + 4 * self.threads


@dataclass(frozen=True)
class Token(OneToken):
    template = "rwkv8/rwkv8_token"
    parameters = (params.TOKEN,)


@dataclass(frozen=True)
class TokenFinish(Finish):
    template = "rwkv8/rwkv8_token_finish"
    parameters = (params.TOKEN_FINISH,)


Kind = TypeVar("Kind", bound=Sweep)


def most_columns(kind: type[Sweep], arch: Arch) -> int:
    """The most that a block can own."""
    patches = kind.most_patches if arch.features["mma"] else Sweep.most_patches
    fits = kind(FLOAT32, FLOAT32, 2, 2, patches, 1, True, 0).shared_bytes <= arch.shared_bytes
    return patches * (32 if fits else 16)


def configure(
    kind: type[Kind],
    arch: Arch,
    element: DType,
    columns: int,
    vectorized: tuple[bool, bool],
    exact: bool = False,
) -> Kind:
    """`vectorized` is said of the query, then of the other rows.

    `exact` asks for float32's accuracy.
    """
    limbs = row_limbs = 2
    if arch.features["mma"]:
        row_limbs = 1 if element == BFLOAT16 else 2 + (exact and kind is not Forward)
        # The gradients of q and the decay are differences of nearly equal sums.
        limbs = row_limbs if kind is Forward else max(2, row_limbs)
    part = BFLOAT16 if element == BFLOAT16 else FLOAT32
    patches = ceil_div(min(columns, most_columns(kind, arch)), 32)
    staged = all(vectorized) and arch.features["mma"]
    # From the best to the smallest. A first stage is worth more than a longer round.
    sizes = [(chunks, stages) for chunks in (4, 2, 1) for stages in ((4, 2, 1) if staged else (0,))]
    configs = (
        kind(element, part, limbs, row_limbs, patches, chunks, vectorized[1], stages)
        for chunks, stages in (*sizes, (1, 0))
    )
    return next(config for config in configs if config.shared_bytes <= arch.shared_bytes)
