"""The structures and the configurations of the kernels in kernels/lowbit."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.matmul.configs import Tiled
from dragonrt.ops.params import FLAT
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.params import F32, F64, I32, I64, POINTER, Struct, View

SCALE = Struct("lowbit::Scale", pointer=POINTER, value=F32)
FORWARD, FORWARD_RELU, GRADIENT = (
    Struct(f"lowbit::{name}", first=SCALE, second=SCALE, threshold=F32)
    for name in ("Forward", "ForwardRelu", "Gradient")
)
FORWARD_BY_TOKEN, FORWARD_RELU_BY_TOKEN = (
    Struct(f"lowbit::{name}ByToken", row_scales=View(2), rest=FORWARD)
    for name in ("Forward", "ForwardRelu")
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
ENCODE_TOKENS = Struct(
    "lowbit::encode_tokens::Call",
    x=View(4),
    codes=View(4),
    scales=POINTER,
    divisor=F64,
    limit=F32,
    all_tokens=I32,
    tokens=I32,
    heads=I32,
    channels=I32,
    log2_team=I32,
)
DECODE = Struct(
    "lowbit::decode::Call",
    codes=FLAT,
    out=POINTER,
    scale=SCALE,
    scale_stride=I64,
    run=I64,
    log2_run=I64,
    tokens=I64,
    batch_runs=I64,
    batch_stride=I64,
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
class EncodeTokens(PdlConfig):
    template = "lowbit/encode_tokens"
    parameters = (ENCODE_TOKENS,)
    threads = 512
    shared_bytes = 128
    held_quads: ClassVar[int] = 8  # by a thread
    element: DType
    vectorized: bool
    maximum: bool
    rule: str


@dataclass(frozen=True)
class Decode(PdlConfig):
    template = "lowbit/decode"
    parameters = (DECODE,)
    dense: bool
    runs: str
    by_token: bool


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
