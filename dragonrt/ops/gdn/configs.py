"""The GDN kernels' configurations, and the pure function that picks one."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.sizes import ceil_div, round_up
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.arrays import ALIGNMENT, Layout, Shape
from dragonrt.runtime.device import KernelConfig, OverlappingConfig
from dragonrt.runtime.dtypes import FLOAT16, FLOAT32, DType

ALGORITHMS = ("token_pipe", "token_warp", "token_fast", "chunk_fma", "chunk_mma")
MAX_HEAD_SIZE = 256
# Shorter keys all resemble each other, which costs accuracy, and records outweigh shorter values.
_LEAST_TENSOR_CORE_HEAD = 32


@dataclass(frozen=True)
class Problem(KernelConfig):
    """What every algorithm is compiled for. Lengths and head counts are not among it."""

    element: DType
    gate: DType
    beta: DType
    output: DType
    key_size: int
    value_size: int
    normalize: bool

    @property
    def block_columns(self) -> int:
        """How many of a head's value columns one block owns."""
        return 32


@dataclass(frozen=True)
class TokenPipe(Problem):
    template = "gdn/token_pipe"
    threads = 128

    @property
    def shared_bytes(self) -> int:
        return 4 * (2 * round_up(self.key_size, 4) + 4 * self.threads)


@dataclass(frozen=True)
class TokenWarp(Problem):
    template = "gdn/token_warp"
    threads = 128


@dataclass(frozen=True)
class TokenFast(Problem):
    template = "gdn/token_fast"
    lane_columns: int
    run_tokens: int

    @property
    def block_columns(self) -> int:
        return 16 * self.lane_columns

    @property
    def shared_bytes(self) -> int:
        key_row = round_up(self.key_size, 32) + 4
        return 2 * 4 * self.run_tokens * (2 * key_row + self.block_columns + 3)


@dataclass(frozen=True)
class ChunkFma(TokenFast):
    template = "gdn/chunk_fma"

    @property
    def shared_bytes(self) -> int:
        weights, exchange = 2 * self.run_tokens + 2, 128
        return super().shared_bytes + 4 * self.run_tokens * (2 * weights + exchange)


@dataclass(frozen=True)
class ChunkMma(Problem):
    template = "gdn/chunk_mma"
    threads = 512
    overlaps = True
    scanning_blocks: ClassVar[int] = 2  # of a cluster
    head_size: ClassVar[int] = 128
    tile: ClassVar[int] = 64
    tiled_output: bool  # stored by TMA, else element by element
    scan_pass: str = "Output"  # or another Pass of kernels/gdn/sm90/job.cuh
    has_producer_block: bool = False  # by a third block, which prepares the chunks

    @property
    def cluster_blocks(self) -> int:
        return self.scanning_blocks + self.has_producer_block

    @property
    def block_columns(self) -> int:
        return self.tile

    @property
    def shared_bytes(self) -> int:
        tiles, vectors_and_barriers = 4 * 6 + 3, 10 * 1024
        return tiles * 2 * self.tile**2 + vectors_and_barriers


@dataclass(frozen=True)
class JoinPieces(OverlappingConfig):
    template = "gdn/join_pieces"
    blocks_a_head: ClassVar[int] = 16
    shared_bytes = 4 * ChunkMma.head_size * 8 * (1 + 8)


@dataclass(frozen=True)
class SpanGradients(Problem):
    template = "gdn/segment_gradients"
    threads = 384
    overlaps = True
    span: ClassVar[int] = 128
    shared_bytes = 7 * 2 * span * ChunkMma.head_size + 3 * 1024


@dataclass(frozen=True)
class ChunkMmaPrepare(Problem):
    template = "gdn/sm80/chunk_mma_prepare"
    derived = ("prepared_bytes",)
    threads = 128
    chunk: ClassVar[int] = 32
    prepared_bytes: ClassVar[int] = 3472


@dataclass(frozen=True)
class ChunkMmaScan(Problem):
    template = "gdn/sm80/chunk_mma_scan"
    derived = "warps", "stages"
    vectorized_output: bool  # it holds aligned quads

    @property
    def preparation(self) -> ChunkMmaPrepare:
        return ChunkMmaPrepare(*(getattr(self, x.name) for x in dataclasses.fields(Problem)))

    @property
    def warps(self) -> int:
        """Two blocks a head."""
        return max(2, ceil_div(self.value_size, 32))

    @property
    def block_columns(self) -> int:
        return 16 * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def stages(self) -> int:
        """As many as leave room for a second block on an A100."""
        return max(2, min(6, 80 * 1024 // self._stage_bytes))

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes

    @property
    def _stage_bytes(self) -> int:
        pieces = 2 * (2 * ceil_div(self.key_size, 16) + 1) + (2 * self.warps | 2)
        return 16 * ChunkMmaPrepare.chunk * pieces + ChunkMmaPrepare.prepared_bytes


@dataclass(frozen=True)
class Gather(KernelConfig):
    template = "gdn/gather"
    tokens: ClassVar[int] = 32
    channels: ClassVar[int] = 128
    shared_bytes = 4 * tokens * (channels + 1)
    source: DType
    target: DType

    @classmethod
    def unless_whole(cls, rows: Layout, target: DType) -> "Gather | None":
        """None if [B,T,H,size] is of that type already, in whole, aligned pieces of 16 bytes."""
        # Even a single token's stride is walked, to rows that are then not read.
        aligned = rows.tileable and rows.strides[1] % ALIGNMENT == 0
        whole = rows.dtype == target and aligned and rows.shape[3] % 8 == 0
        return None if whole else cls(rows.dtype, target)

    def blocks(self, rows: Layout) -> int:
        batch, tokens, heads, size = rows.shape
        return batch * ceil_div(tokens, self.tokens) * heads * ceil_div(size, self.channels)

    def padded_shape(self, rows: Layout) -> Shape:
        """Of the copy, whose rows end in zeros."""
        return *rows.shape[:3], round_up(rows.shape[3], 8)


@dataclass(frozen=True)
class NormGate(KernelConfig):
    template = "gdn/norm_gate"
    block_rows: ClassVar[int] = 8
    raw: DType
    element: DType
    gamma: DType
    size: int
    silu: bool


@dataclass(frozen=True)
class ZeroTail(KernelConfig):
    template = "gdn/zero_tail"
    output: DType


def on_planes(algorithm: str, arch: Arch, element: DType, sizes: tuple[int, int]) -> bool:
    """Whether the call goes to the kernels of planes.py, which read float32 themselves."""
    served = element == FLOAT32 and sizes == (128, 128) and arch.features["wgmma"]
    return algorithm == "chunk_mma" and served


def obstacle(
    algorithm: str, arch: Arch, element: DType, precision: str, sizes: tuple[int, int] = (128, 128)
) -> str | None:
    """Why `algorithm` cannot serve such a call, if it cannot."""
    if algorithm != "chunk_mma":
        return None
    if not arch.features["mma"]:
        return f"it needs compute_80, and the architecture is {arch}"
    if (
        element == FLOAT32
        and precision != "fast"
        and not on_planes(algorithm, arch, element, sizes)
    ):
        return (
            'it rounds float32 to float16, which needs precision="fast", '
            "except on compute_90 with head sizes of 128"
        )
    return None


def resolve(
    algorithm: str, arch: Arch, element: DType, sizes: tuple[int, int], precision: str
) -> str:
    """By the head sizes. A sequence's bits must not depend on lengths or the batch."""
    if algorithm == "auto":
        narrow = min(sizes) < _LEAST_TENSOR_CORE_HEAD
        blocked = narrow or obstacle("chunk_mma", arch, element, precision, sizes)
        return "token_fast" if blocked else "chunk_mma"
    reason = obstacle(algorithm, arch, element, precision, sizes)
    if reason:
        raise ValueError(f"algorithm: {algorithm!r} cannot serve this call: {reason}")
    return algorithm


def tensor_core_type(element: DType) -> DType:
    return FLOAT16 if element == FLOAT32 else element


def configure(algorithm: str, arch: Arch, problem: Problem, out: Layout) -> Problem:
    """The kernel that walks the sequence."""
    fields = dict(vars(problem))
    if algorithm == "token_pipe":
        return TokenPipe(**fields)
    if algorithm == "token_warp":
        return TokenWarp(**fields)
    if algorithm == "chunk_mma":
        fields["element"] = tensor_core_type(problem.element)
        if arch.features["wgmma"] and problem.key_size == problem.value_size == ChunkMma.head_size:
            return ChunkMma(**fields, tiled_output=out.tileable and out.dtype == fields["element"])
        return ChunkMmaScan(**fields, vectorized_output=out.holds_quads)
    kind = TokenFast if algorithm == "token_fast" else ChunkFma
    # At most 64 registers of state a thread, and the longer run where its buffers fit.
    config = kind(**fields, lane_columns=4 if problem.key_size <= 128 else 2, run_tokens=16)
    if problem.key_size > 128 or config.shared_bytes > arch.shared_bytes:
        return dataclasses.replace(config, run_tokens=8)
    return config
