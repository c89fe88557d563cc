"""The configurations of the kernels in kernels/lowbit."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.matmul.configs import Tiled
from dragonrt.runtime.device import OverlappingConfig
from dragonrt.runtime.dtypes import FLOAT32, INT32, DType


@dataclass(frozen=True)
class Settle(OverlappingConfig):
    template = "lowbit/settle"
    shared_bytes = 64
    maximum: bool


@dataclass(frozen=True)
class Measure(Settle):
    template = "lowbit/measure"
    most_blocks: ClassVar[int] = 1024
    element: DType
    dense: bool


@dataclass(frozen=True)
class Encode(OverlappingConfig):
    template = "lowbit/encode"
    element: DType
    dense: bool
    rule: str


@dataclass(frozen=True)
class Decode(OverlappingConfig):
    template = "lowbit/decode"
    dense: bool
    runs: str


@dataclass(frozen=True)
class PackState(OverlappingConfig):
    template = "lowbit/pack_state"
    element: DType
    dense: bool
    run_lanes: int  # 0 for a run of any length


@dataclass(frozen=True)
class Words(OverlappingConfig):
    template = "lowbit/words"
    dense: bool
    pack: bool


@dataclass(frozen=True)
class Relayout(OverlappingConfig):
    template = "lowbit/relayout"
    side: ClassVar[int] = 64


@dataclass(frozen=True)
class RawDp4a(Tiled):
    template = "lowbit/raw_dp4a"
    threads = 128


RAW_DP4A = RawDp4a(INT32, INT32, FLOAT32, "lowbit::Forward", limbs=1, rows=1, columns=128)
