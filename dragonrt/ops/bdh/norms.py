"""The norms of kernels/bdh/norms.cuh, and the epilogues by which products carry them.

Every array is [B,H,T,D], with one head where the norm is the output's.
"""

import functools
from typing import NamedTuple

from dragonrt.ops.bdh import kernels
from dragonrt.ops.matmul.params import FusedEpilogue, RowEpilogue
from dragonrt.runtime.dtypes import CUDA_NAMES, DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, POINTER, Packed, Struct, View

_EXTENT = Struct("bdh::Extent", heads=I32, rows=I32, tokens=I32)


class Norm(NamedTuple):
    kind: Struct
    fields: Packed
    rows: int  # of all heads


def of_context(context: Layout, normalized: Layout) -> Norm:
    """LN(a), which may replace a."""
    return _norm("ContextNorm", (context.dtype,), context=context, normalized=normalized)


def through_context(context: Layout, grad: Layout) -> Norm:
    """Turns the gradient of LN(a) into that of a."""
    return _norm("ContextNormBackward", (context.dtype,), context=context, grad=grad)


def of_output(update: Layout, x: Layout, out: Layout) -> Norm:
    """LN(x + LN(z)), which may replace x."""
    return _norm("OutputNorm", (x.dtype,), update=update, x=x, out=out)


def through_output(
    update: Layout, x: Layout, grad_out: Layout, grad_update: Layout, grad_x: Layout
) -> Norm:
    """From the output's gradient to those of z and of the residual x."""
    arrays = {"grad_out": grad_out, "grad_update": grad_update, "grad_x": grad_x}
    return _norm("OutputNormBackward", (x.dtype, grad_update.dtype), update=update, x=x, **arrays)


@functools.cache
def row_epilogue(norm: Struct) -> RowEpilogue:
    return RowEpilogue(f"bdh::NormEpilogue<{norm}>", arrivals=POINTER, norm=norm)


@functools.cache
def encode_with(context: Struct, output: Struct) -> FusedEpilogue:
    """`kernels.ENCODE` with those two norms as its prologue."""
    name = f"bdh::EncodeWithNorms<{context}, {output}>"
    return FusedEpilogue(
        name, 0, twin=POINTER, angles=kernels.ANGLES, context=context, output=output
    )


def _norm(name: str, types: tuple[DType, ...], **arrays: Layout) -> Norm:
    batch, heads, tokens, width = next(iter(arrays.values())).shape
    kind = _kind(name, width, types, *arrays)
    extent = _EXTENT(heads=heads, rows=batch * tokens, tokens=tokens)
    return Norm(kind, kind(extent=extent, **arrays), batch * heads * tokens)


@functools.cache
def _kind(name: str, width: int, types: tuple[DType, ...], *arrays: str) -> Struct:
    arguments = ", ".join([str(width), *(CUDA_NAMES[x] for x in types)])
    return Struct(f"bdh::{name}<{arguments}>", extent=_EXTENT, **dict.fromkeys(arrays, View(4)))
