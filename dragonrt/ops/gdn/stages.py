"""The small kernels around the delta rule. Each function adds its launch to a script."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from dragonrt.runtime.config import KernelConfig
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import ALIGNMENT, Layout, Scalar
from dragonrt.runtime.params import F32, I32, POINTER, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div, round_up

_GATHER = Struct(
    "gdn::gather::Call", source=View(4), target=View(4), tokens=I32, heads=I32, size=I32
)
_NORM_GATE = Struct(
    "gdn::norm_gate::Call",
    raw=View(3),
    z=View(3),
    gamma=View(1),
    y=View(3),
    y16=View(3),
    rows=I32,
    heads=I32,
    scale=F32,
    eps=F32,
    raw_scales=POINTER,
)


@dataclass(frozen=True)
class Gather(KernelConfig):
    template = "gdn/gather"
    parameters = (_GATHER,)
    tokens: ClassVar[int] = 32
    channels: ClassVar[int] = 128
    shared_bytes = 4 * tokens * (channels + 1)
    source: DType
    target: DType


def vector_rows(script: Script, x: Layout, element: DType) -> Layout:
    """[B,T,H,size] as `element`, in aligned vectors of 16 bytes: x itself, or else a copy."""
    batch, tokens, heads, size = x.shape
    # Kernels step by the tokens' stride even if there is one token, to rows that they do not read.
    if x.dtype == element and size % 8 == 0 and x.strides[1] % ALIGNMENT == 0 and x.tileable:
        return x
    copy = script.scratch(element, batch, tokens, heads, round_up(size, 8))  # rows end in zeros
    blocks = batch * ceil_div(tokens, Gather.tokens) * heads * ceil_div(size, Gather.channels)
    call = _GATHER(source=x, target=copy, tokens=tokens, heads=heads, size=size)
    script.launch(Gather(x.dtype, element), blocks, call)
    return copy.view(x.shape, copy.strides)


class GatedNorm(NamedTuple):
    """The RMS norm and the gate that `gdn_recurrence` applies to the rule's output."""

    z: Layout
    gamma: Layout
    y16: Layout
    eps: Scalar
    silu: bool


@dataclass(frozen=True)
class NormGate(KernelConfig):
    template = "gdn/norm_gate"
    parameters = (_NORM_GATE,)
    block_rows: ClassVar[int] = 8
    raw: DType
    element: DType
    gamma: DType
    size: int
    silu: bool
    scaled_tokens: int


class RawScales(NamedTuple):
    """The factors that complete a float16 raw output."""

    factors: Layout  # float32 [chunks,H,size/16]
    tokens: int  # of a chunk


def norm_gate(
    script: Script, raw: Layout, scale: float, norm: GatedNorm, y: Layout, scales: RawScales | None
) -> None:
    """From `raw` [T,H,size] times `scale` and `scales` to y and y16."""
    tokens, heads, size = raw.shape
    factors, scaled_tokens = scales or (None, 0)
    config = NormGate(raw.dtype, norm.z.dtype, norm.gamma.dtype, size, norm.silu, scaled_tokens)
    call = _NORM_GATE(
        raw=raw,
        z=norm.z,
        gamma=norm.gamma,
        y=y,
        y16=norm.y16,
        rows=tokens * heads,
        heads=heads,
        scale=scale,
        eps=norm.eps,
        raw_scales=factors,
    )
    script.launch(config, ceil_div(tokens * heads, config.block_rows), call)
