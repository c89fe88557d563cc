"""The configurations of the kernels in kernels/recurrent."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.matmul.configs import TiledWgmma
from dragonrt.ops.recurrent import params
from dragonrt.runtime.config import Parameters, PdlConfig
from dragonrt.runtime.dtypes import DType


@dataclass(frozen=True)
class Weigh(PdlConfig):
    template = "recurrent/weigh"
    parameters = (params.WEIGH,)
    source: DType
    target: DType


@dataclass(frozen=True)
class Mask(PdlConfig):
    template = "recurrent/causal_mask"
    parameters = (params.MASK,)
    side: ClassVar[int] = 32
    shared_bytes = 4 * (4 * 32 + 32 * 33 + 8)
    element: DType
    backward: bool


@dataclass(frozen=True)
class DecayGrad(PdlConfig):
    template = "recurrent/decay_grad"
    parameters = (params.DECAY_GRAD,)
    shared_bytes = 32
    partials: ClassVar[int] = 256  # of a head's gradient, so that no two blocks add to the same
    source: DType
    element: DType


@dataclass(frozen=True)
class DecayGradTotal(PdlConfig):
    template = "recurrent/decay_grad_total"
    parameters = (params.DECAY_GRAD_TOTAL,)
    shared_bytes = 32


@dataclass(frozen=True)
class StateScan(TiledWgmma):
    template = "recurrent/state_scan"


@dataclass(frozen=True)
class QueryGradient(TiledWgmma):
    template = "recurrent/query_gradient"
    parameters = (params.QUERY_GRADIENT,)
    most_warps: ClassVar[int] = 8  # that multiply; each needs a row of the decay's partials


@dataclass(frozen=True)
class Sweep(PdlConfig):
    """A block owns `columns` of the state, and a run of channels that is a multiple of `step`."""

    parameters: ClassVar[Parameters] = (params.SWEEP,)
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
class Finish(PdlConfig):
    template = "recurrent/finish"
    parameters: ClassVar[Parameters] = (params.FINISH,)
    threads = 1024
    columns: ClassVar[int] = 256
    shared_bytes = 16 * 1024 + 512 + 16
    element: DType


@dataclass(frozen=True)
class LongSweep(PdlConfig):
    """A block owns `columns` of a `run` of channels, and takes so many `tokens` at a time."""

    template = "recurrent/long_sweep"
    parameters = (params.LONG_SWEEP,)
    threads = 384
    shared_bytes = 3 * 9 * 8192 + 1024
    derived = ("run",)
    columns: ClassVar[int] = 64
    run: ClassVar[int] = 512
    tokens: ClassVar[int] = 64


@dataclass(frozen=True)
class LongFinish(PdlConfig):
    template = "recurrent/long_finish"
    parameters = (params.LONG_FINISH,)
    threads = 128
    shared_bytes = 8192 + 4 * 64
