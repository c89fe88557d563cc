"""The structure and the configurations of the kernels in kernels/gdn/backward."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.gdn.sequences import CHUNK_INDEX
from dragonrt.runtime.config import KernelConfig
from dragonrt.runtime.dtypes import CUDA_NAMES, FLOAT16, DType
from dragonrt.runtime.params import F32, I32, POINTER, Struct, View
from dragonrt.runtime.sizes import ceil_div

SEGMENT = 64
_CHUNK = 16
_CHUNKS = SEGMENT // _CHUNK
_PAIRS = _CHUNKS * (_CHUNKS + 1) // 2
_SHARED_BUDGET = 48 * 1024  # so that two blocks fit every card from 8.0 on

CALL = Struct(
    "gdn::backward::Call",
    q=View(4),
    k=View(4),
    v=View(4),
    grad=View(4),
    g=View(3),
    beta=View(3),
    dq=View(4),
    dk=View(4),
    dv=View(4),
    dg=View(3),
    dbeta=View(3),
    state=View(4),
    grad_state=View(4),
    dstate=View(4),
    key_segments=POINTER,
    value_segments=POINTER,
    offsets=POINTER,
    segment_index=CHUNK_INDEX,
    tokens=I32,
    key_heads=I32,
    value_heads=I32,
    cyclic_heads=I32,
    normalize=I32,
    scale=F32,
)


@dataclass(frozen=True)
class Shape(KernelConfig):
    """What all five kernels are compiled for."""

    parameters = (CALL,)
    derived: ClassVar[tuple[str, ...]] = "block", "row_block"
    element: DType
    gate: DType
    beta: DType
    key_size: int
    value_size: int
    tensor_cores: bool  # otherwise the products are float32 multiply-adds
    limbs: int  # an operand takes the room of so many 16-bit numbers

    @property
    def scaled(self) -> bool:
        """Whether a block has a scale, which keeps it within float16's range."""
        return self.limbs == 1 and self.element == FLOAT16

    @property
    def block(self) -> str:
        return "ScaledBlock" if self.scaled else self.row_block

    @property
    def row_block(self) -> str:
        if not self.tensor_cores:
            return "FloatBlock"
        return f"Block<1, {CUDA_NAMES[self.element]}>" if self.limbs == 1 else "Block<2>"

    @property
    def key_blocks(self) -> int:
        return ceil_div(self.key_size, 16)

    @property
    def value_blocks(self) -> int:
        return ceil_div(self.value_size, 16)

    @property
    def row_tile_bytes(self) -> int:
        return 512 * self.limbs

    @property
    def tile_bytes(self) -> int:
        return self.row_tile_bytes + 32 * self.scaled

    @property
    def token_bytes(self) -> int:
        """E, Z and dO of a slab."""
        return _CHUNKS * (2 * self.tile_bytes + self.row_tile_bytes)

    @property
    def prepared_bytes(self) -> int:
        return 2 * self.tile_bytes + 3 * 4 * _CHUNK + 16 * self.scaled

    @property
    def key_segment_bytes(self) -> int:
        rows = _CHUNKS * self.key_blocks * self.row_tile_bytes
        scales = 4 * (SEGMENT + _CHUNKS * self.key_blocks * (self.element == FLOAT16))
        return 2 * (rows + _PAIRS * self.tile_bytes + scales)

    @property
    def value_segment_bytes(self) -> int:
        slab = self.token_bytes + 2 * self.key_blocks * self.tile_bytes
        gates, paths = 8 + 3 * 4, 4 * (2 * self.key_blocks + _CHUNKS + 1)
        return _CHUNKS * self.prepared_bytes + self.value_blocks * slab + SEGMENT * (gates + paths)


@dataclass(frozen=True)
class Prepare(Shape):
    template = "gdn/backward/backward_prepare"
    derived = *Shape.derived, "finer_block", "key_segment_bytes", "value_segment_bytes"
    threads = 32 * _CHUNKS

    @property
    def finer_block(self) -> str:
        """For the triangular solve, whose errors grow where keys repeat."""
        return f"Block<{self.limbs + 1}>" if self.tensor_cores else self.block


@dataclass(frozen=True)
class Staged(Shape):
    """Its operands come through kernels/gdn/backward/pipeline.cuh."""

    derived: ClassVar[tuple[str, ...]] = *Shape.derived, "stages"

    @property
    def stage_bytes(self) -> int:
        return self.token_bytes

    @property
    def stages(self) -> int:
        """Multiply-adds take far longer than their copies, and must fit the oldest cards."""
        return max(2, min(8, _SHARED_BUDGET // self.stage_bytes)) if self.tensor_cores else 1

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes


@dataclass(frozen=True)
class ByChannel(Staged):
    """A warp owns 16 channels, and `parts` blocks share a head."""

    derived = *Staged.derived, "warps"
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
        return 2 * self.key_blocks * self.row_tile_bytes + self.prepared_bytes + rows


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
