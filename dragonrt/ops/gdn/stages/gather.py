"""The launch of kernels/gdn/gather.cuh."""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.runtime.config import KernelConfig
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import ALIGNMENT, Layout
from dragonrt.runtime.params import I32, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div, round_up

_GATHER = Struct(
    "gdn::gather::Call", source=View(4), target=View(4), tokens=I32, heads=I32, size=I32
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


def has_vector_rows(x: Layout) -> bool:
    # Kernels step by the tokens' stride even if there is one token, to rows that they do not read.
    return x.shape[3] % 8 == 0 and x.strides[1] % ALIGNMENT == 0 and x.tileable


def vector_rows(script: Script, x: Layout, element: DType) -> Layout:
    """[B,T,H,size] as `element`, in aligned vectors of 16 bytes: x itself, or else a copy."""
    return x if x.dtype == element and has_vector_rows(x) else copied(script, x, element)


def copied(script: Script, x: Layout, element: DType) -> Layout:
    batch, tokens, heads, size = x.shape
    copy = script.scratch(element, batch, tokens, heads, round_up(size, 8))  # rows end in zeros
    blocks = batch * ceil_div(tokens, Gather.tokens) * heads * ceil_div(size, Gather.channels)
    call = _GATHER(source=x, target=copy, tokens=tokens, heads=heads, size=size)
    script.launch(Gather(x.dtype, element), blocks, call)
    return copy.view(x.shape, copy.strides)
