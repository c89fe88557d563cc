"""What every design of the backward pass is given, and the launches that they share."""

from typing import NamedTuple

from dragonrt.ops.gdn.configs import Gather, ZeroTail
from dragonrt.ops.script import Field, Ref, Script, wide
from dragonrt.runtime.dtypes import DType

_TAIL_BLOCKS = 256


class Arrays(NamedTuple):
    """States are [N,Hv,K,V], whatever their strides. The other gradients are dense."""

    q: Ref
    k: Ref
    v: Ref
    g: Ref
    beta: Ref
    grad_output: Ref
    q_gradient: Ref
    k_gradient: Ref
    v_gradient: Ref
    g_gradient: Ref
    beta_gradient: Ref
    initial_state: Ref | None
    grad_state: Ref | None
    initial_state_gradient: Ref | None
    cu_seqlens: Ref | None

    @property
    def sequences(self) -> int:
        return self.cu_seqlens.shape[0] - 1 if self.cu_seqlens else self.q.shape[0]

    @property
    def offsets(self) -> tuple[Field, ...]:
        """As gdn::Offsets."""
        packed = self.cu_seqlens
        return (packed, wide(packed.layout.dtype.itemsize)) if packed else (bytes(24),)


class Options(NamedTuple):
    scale: float
    normalize: bool
    cyclic: bool
    precision: str
    algorithm: str


def whole_rows(script: Script, x: Ref, element: DType) -> Ref:
    """[B,T,H,size] as `element`, in whole pieces of 16 bytes; a copy if need be."""
    gather = Gather.unless_whole(x.layout, element)
    if gather is None:
        return x
    copy = script.scratch(element, *gather.padded_shape(x.layout))
    script.launch(gather, gather.blocks(x.layout), x, copy, *x.shape[1:])
    return copy


def zero_tails(script: Script, x: Arrays) -> None:
    """Zeroes the gradients of the tokens after the last packed sequence."""
    if x.cu_seqlens is None:
        return
    for gradient in x.q_gradient, x.k_gradient, x.v_gradient, x.g_gradient, x.beta_gradient:
        layout = gradient.layout
        shape, strides = layout.shape[1:], layout.strides[1:]
        if len(shape) == 2:
            shape, strides = (shape[0], 1, shape[1]), (strides[0], 0, strides[1])
        rows = gradient._replace(layout=layout.view(shape, strides))
        blocks = min(shape[0], _TAIL_BLOCKS)
        script.launch(ZeroTail(layout.dtype), blocks, rows, *x.offsets, x.sequences, *shape)
