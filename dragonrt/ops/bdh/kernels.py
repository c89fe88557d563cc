"""The structures and the configurations of the kernels in kernels/bdh."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.matmul.configs import Box, Tiled
from dragonrt.ops.matmul.params import FusedEpilogue
from dragonrt.runtime.config import Parameters, PdlConfig
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.params import (
    F32,
    F64,
    I32,
    I64,
    POINTER,
    TENSOR_MAP,
    WORD_SCALAR,
    Struct,
    View,
)
from dragonrt.runtime.sizes import round_up

INTEGERS = Struct("bdh::Integers", data=POINTER, stride=I64, bytes=I64, number=WORD_SCALAR)
ROPE = Struct("bdh::Rope", positions=INTEGERS, exponent_step=F64)
DROPOUT = Struct("bdh::Dropout", seed=INTEGERS, threshold=I32, quads=I32, scale=F32)
ANGLES = Struct("bdh::Angles", positions=View(2), frequencies=POINTER)

ENCODE = FusedEpilogue("bdh::Encode", 0, twin=POINTER, angles=ANGLES)
# By whether they drop neurons.
GATES = [
    FusedEpilogue(f"bdh::Gate<{x}>", 1, twin=POINTER, dropout=DROPOUT) for x in ("false", "true")
]
GATE_BACKWARD = FusedEpilogue("bdh::GateBackward", 2, twin=POINTER, dropout_scale=F32)
ENCODE_BACKWARD = FusedEpilogue("bdh::EncodeBackward", 1, angles=ANGLES)

CONTEXT = Struct("bdh::gate_decode::Context", a=View(4), tokens=I32)

ROPE_TABLES = Struct(
    "bdh::rope_tables::Call",
    rope=ROPE,
    positions=POINTER,
    frequencies=POINTER,
    arrivals=POINTER,
    rows=I32,
    tokens=I32,
    pairs=I32,
    counters=I32,
)
TOKEN = Struct(
    "bdh::token::Call",
    inputs=View(3),
    encoder=View(3),
    fired=View(3),
    parts=View(4),
    batch=I32,
    neurons=I32,
)
TOKEN_STATE = Struct("bdh::token::State", before=View(4), after=View(4), rope=ROPE)
TOKEN_DECODER = Struct("bdh::token::Decoder", weight=View(3), dropout=DROPOUT)
TOKEN_NORM = Struct("bdh::token_norm::Call", parts=View(3), x=View(2), out=View(2), count=I32)


@dataclass(frozen=True)
class GateDecode(Tiled):
    template = "bdh/gate_decode"
    threads = 384
    step_terms = 64
    boxes = Box(64, 128), Box(64, 64, by_rows=True)
    shared_bytes = (8 + 2 * 6 + 2 * 4) * 64 * 128 + 1024
    width: int
    drops: bool

    @property
    def parameters(self) -> Parameters:
        return *super().parameters, TENSOR_MAP, DROPOUT, CONTEXT


@dataclass(frozen=True)
class RopeTables(PdlConfig):
    template = "bdh/rope_tables"
    parameters = (ROPE_TABLES,)


@dataclass(frozen=True)
class NormAlone(PdlConfig):
    template = "bdh/norm_alone"
    norm: Struct

    @property
    def parameters(self) -> Parameters:
        return (self.norm,)


@dataclass(frozen=True)
class Token(PdlConfig):
    """A block owns `neurons` of one head, for so many batch rows."""

    neurons: ClassVar[int] = 128
    input: DType
    encoder: DType
    decoder: DType
    width: int
    rows: int
    vectorized: bool

    @property
    def shared_bytes(self) -> int:
        return 4 * self.rows * (4 * self.threads + round_up(self.width, 4) + self.neurons)


@dataclass(frozen=True)
class TokenRecall(Token):
    template = "bdh/token_recall"
    parameters = TOKEN, TOKEN_STATE


@dataclass(frozen=True)
class TokenUpdate(Token):
    template = "bdh/token_update"
    parameters = TOKEN, TOKEN_DECODER


@dataclass(frozen=True)
class TokenNorm(PdlConfig):
    template = "bdh/token_norm"
    parameters = (TOKEN_NORM,)
    threads = 1024
    element: DType
    width: int
    residual: bool

    @property
    def shared_bytes(self) -> int:
        return 16 * self.threads + 4 * round_up(self.width, 256)
