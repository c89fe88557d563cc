"""The configurations of the kernels in kernels/recurrent."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.matmul.configs import TiledWgmma
from dragonrt.runtime.device import OverlappingConfig
from dragonrt.runtime.dtypes import DType


@dataclass(frozen=True)
class Weigh(OverlappingConfig):
    template = "recurrent/weigh"
    source: DType
    target: DType


@dataclass(frozen=True)
class Mask(OverlappingConfig):
    template = "recurrent/causal_mask"
    side: ClassVar[int] = 32
    shared_bytes = 4 * (4 * 32 + 32 * 33 + 8)
    element: DType
    backward: bool


@dataclass(frozen=True)
class SlopeTotal(OverlappingConfig):
    template = "recurrent/decay_grad_total"
    shared_bytes = 32
    slots: ClassVar[int] = 256


@dataclass(frozen=True)
class Slope(SlopeTotal):
    template = "recurrent/decay_grad"
    source: DType
    element: DType


@dataclass(frozen=True)
class StateScan(TiledWgmma):
    template = "recurrent/state_scan"


@dataclass(frozen=True)
class Sweep(OverlappingConfig):
    """A block owns `columns` of the state, and a run of channels that is a multiple of `step`."""

    columns: ClassVar[int]
    step: ClassVar[int]
    resident: ClassVar[int]
    element: DType


@dataclass(frozen=True)
class OneToken(Sweep):
    template = "recurrent/one_token"
    columns, step, resident = 64, 16, 2
    shared_bytes = 16 * 256
    vectorized: bool


@dataclass(frozen=True)
class FusedChunk(Sweep):
    template = "recurrent/fused_chunk"
    columns, step, resident = 128, 64, 1
    threads = 384
    tokens: ClassVar[int] = 128
    limbs: int

    @property
    def shared_bytes(self) -> int:
        return self.limbs * 8 * 8192 + 1024


@dataclass(frozen=True)
class Finish(OverlappingConfig):
    template = "recurrent/finish"
    threads = 1024
    columns: ClassVar[int] = 256
    shared_bytes = 16 * 1024 + 512 + 16
    element: DType
