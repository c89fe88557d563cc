"""The configurations of the kernels in kernels/gdn/backward, and the choice of their arithmetic."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.device import KernelConfig
from dragonrt.runtime.dtypes import CUDA_NAMES, FLOAT32, DType

SPAN = 64
_CHUNK = 16
_CHUNKS = SPAN // _CHUNK
_PAIRS = _CHUNKS * (_CHUNKS + 1) // 2
_SHARED_BUDGET = 48 * 1024  # so that two blocks fit every card from 8.0 on
# Shorter rows all resemble each other, which costs accuracy.
_LEAST_16_BIT_HEAD = 32


def limbs(algorithm: str, arch: Arch, element: DType, head_size: int) -> int:
    """How many 16-bit numbers stand for each of a product's operands; 0 for multiply-adds."""
    if algorithm == "chunk_mma" and not arch.features["mma"]:
        raise ValueError(
            f"algorithm: 'chunk_mma' cannot serve this call: it needs compute_80, "
            f"and the architecture is {arch}"
        )
    if algorithm not in ("auto", "chunk_mma") or not arch.features["mma"]:
        return 0
    return 2 if element == FLOAT32 or head_size < _LEAST_16_BIT_HEAD else 1


@dataclass(frozen=True)
class Shape(KernelConfig):
    """What all five kernels are compiled for."""

    derived: ClassVar[tuple[str, ...]] = ("block",)
    element: DType
    gate: DType
    beta: DType
    key_size: int
    value_size: int
    limbs: int

    @property
    def block(self) -> str:
        return ("FloatBlock", f"Block<1, {CUDA_NAMES[self.element]}>", "Block<2>")[self.limbs]

    @property
    def key_blocks(self) -> int:
        return ceil_div(self.key_size, 16)

    @property
    def value_blocks(self) -> int:
        return ceil_div(self.value_size, 16)

    @property
    def tile_bytes(self) -> int:
        return 512 if self.limbs == 1 else 1024

    @property
    def prepared_bytes(self) -> int:
        return 2 * self.tile_bytes + 3 * 4 * _CHUNK

    @property
    def key_segment_bytes(self) -> int:
        return 2 * (_CHUNKS * self.key_blocks + _PAIRS) * self.tile_bytes + 2 * 4 * SPAN

    @property
    def value_segment_bytes(self) -> int:
        slab = (3 * _CHUNKS + 2 * self.key_blocks) * self.tile_bytes
        gates, paths = 8 + 3 * 4, 4 * (2 * self.key_blocks + _CHUNKS + 1)
        return _CHUNKS * self.prepared_bytes + self.value_blocks * slab + SPAN * (gates + paths)


@dataclass(frozen=True)
class Prepare(Shape):
    template = "gdn/backward/backward_prepare"
    derived = "block", "finer_block", "key_segment_bytes", "value_segment_bytes"
    threads = 32 * _CHUNKS

    @property
    def finer_block(self) -> str:
        """For the triangular solve, whose errors grow where keys repeat."""
        return f"Block<{self.limbs + 1}>" if self.limbs else self.block


@dataclass(frozen=True)
class Staged(Shape):
    """Its operands come through kernels/gdn/backward/pipeline.cuh."""

    derived: ClassVar[tuple[str, ...]] = "block", "stages"

    @property
    def stage_bytes(self) -> int:
        return 3 * _CHUNKS * self.tile_bytes

    @property
    def stages(self) -> int:
        """Multiply-adds take far longer than their copies, and must fit the oldest cards."""
        return max(2, min(8, _SHARED_BUDGET // self.stage_bytes)) if self.limbs else 1

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes


@dataclass(frozen=True)
class ByChannel(Staged):
    """A warp owns 16 channels, and `parts` blocks share a head."""

    derived = "block", "stages", "warps"
    most_warps: ClassVar[int] = 4

    @property
    @abstractmethod
    def channel_blocks(self) -> int: ...

    @property
    def parts(self) -> int:
        return ceil_div(self.channel_blocks, self.most_warps)

    @property
    def warps(self) -> int:
        return ceil_div(self.channel_blocks, self.parts)

    @property
    def threads(self) -> int:
        return 32 * self.warps


@dataclass(frozen=True)
class Scan(ByChannel):
    template = "gdn/backward/backward_scan"

    @property
    def channel_blocks(self) -> int:
        return self.value_blocks

    @property
    def stage_bytes(self) -> int:
        rows = self.warps * _CHUNK * 16 * self.element.itemsize
        return 2 * self.key_blocks * self.tile_bytes + self.prepared_bytes + rows


@dataclass(frozen=True)
class Within(Staged):
    template = "gdn/backward/backward_within"
    threads = 32 * _PAIRS


@dataclass(frozen=True)
class Across(ByChannel):
    template = "gdn/backward/backward_across"

    @property
    def channel_blocks(self) -> int:
        return self.key_blocks

    @property
    def stage_bytes(self) -> int:
        return super().stage_bytes + 2 * self.warps * self.tile_bytes


@dataclass(frozen=True)
class Finish(Shape):
    template = "gdn/backward/backward_finish"


KERNELS = Prepare, Scan, Within, Across, Finish
