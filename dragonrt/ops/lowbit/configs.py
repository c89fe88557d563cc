"""The structures and the configurations of the kernels in kernels/lowbit."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.matmul.configs import Tiled
from dragonrt.ops.params import FLAT
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import FLOAT32, INT32, DType
from dragonrt.runtime.params import F32, F64, I32, I64, POINTER, Struct, View

SCALE = Struct("lowbit::Scale", pointer=POINTER, value=F32)
FORWARD, FORWARD_RELU, GRADIENT = (
    Struct(f"lowbit::{name}", first=SCALE, second=SCALE, threshold=F32)
    for name in ("Forward", "ForwardRelu", "Gradient")
)
MEASURE = Struct("lowbit::calibrate::MeasureCall", x=FLAT, parts=POINTER)
SETTLE = Struct(
    "lowbit::calibrate::SettleCall",
    parts=POINTER,
    divisor=F64,
    given=SCALE,
    scale=POINTER,
    part_count=I32,
)
ENCODE = Struct(
    "lowbit::encode::Call", x=FLAT, codes=POINTER, scale=SCALE, scale_copy=POINTER, limit=F32
)
DECODE = Struct(
    "lowbit::decode::Call",
    codes=FLAT,
    out=POINTER,
    scale=SCALE,
    scale_stride=I64,
    run=I64,
    log2_run=I64,
)
PACK_STATE = Struct("lowbit::pack_state::Call", x=FLAT, codes=POINTER, scales=POINTER, run=I64)
WORDS = Struct(
    "lowbit::words::Call", source=FLAT, target=POINTER, count=I64, codes=I64, words=I64, inner=I64
)
RELAYOUT = Struct("lowbit::relayout::Call", source=View(3), target=View(3), rows=I32, terms=I32)


@dataclass(frozen=True)
class Measure(PdlConfig):
    template = "lowbit/measure"
    parameters = (MEASURE,)
    shared_bytes = 64
    most_blocks: ClassVar[int] = 1024
    maximum: bool
    element: DType
    dense: bool


@dataclass(frozen=True)
class Settle(PdlConfig):
    template = "lowbit/settle"
    parameters = (SETTLE,)
    shared_bytes = 64
    maximum: bool


@dataclass(frozen=True)
class Encode(PdlConfig):
    template = "lowbit/encode"
    parameters = (ENCODE,)
    element: DType
    dense: bool
    rule: str


@dataclass(frozen=True)
class Decode(PdlConfig):
    template = "lowbit/decode"
    parameters = (DECODE,)
    dense: bool
    runs: str


@dataclass(frozen=True)
class PackState(PdlConfig):
    template = "lowbit/pack_state"
    parameters = (PACK_STATE,)
    element: DType
    dense: bool
    run_lanes: int  # 0 for a run of any length


@dataclass(frozen=True)
class Words(PdlConfig):
    template = "lowbit/words"
    parameters = (WORDS,)
    dense: bool
    pack: bool


@dataclass(frozen=True)
class Relayout(PdlConfig):
    template = "lowbit/relayout"
    parameters = (RELAYOUT,)
    side: ClassVar[int] = 64


@dataclass(frozen=True)
class RawDp4a(Tiled):
    template = "lowbit/raw_dp4a"
    threads = 128


RAW_DP4A = RawDp4a(INT32, INT32, FLOAT32, FORWARD, limbs=1, rows=1, columns=128)
