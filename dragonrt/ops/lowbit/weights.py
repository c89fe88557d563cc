"""Weights as the products see them, [head, term, column], and their layout for the forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.lowbit import configs
from dragonrt.ops.lowbit.configs import Relayout, Settle
from dragonrt.ops.lowbit.operands import (
    Quantized,
    Scale,
    check_scale,
    codes_and_scale,
    host_scale,
    scale_number,
    scale_param,
)
from dragonrt.ops.matmul.product import MAX_SIZE
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import FLOAT32, INT8
from dragonrt.runtime.layout import ALIGNMENT, Array, Layout, Shape
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.readers import shape_of
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div, round_up
from dragonrt.runtime.streams import Stream


@dataclass(frozen=True, eq=False)
class PreparedWeight:
    """A copy of w [H,E,L] or u [H*L,D], laid out for the kernels. Opaque, and not for storing."""

    kind: str
    operand: Quantized = field(repr=False)  # [head, term, column], with dense terms


def prepare_lowrank_weight(w: Quantized, *, stream: Stream = None) -> PreparedWeight:
    """Lays out w [H,E,L] once, which `lowrank_projection` otherwise does in every call."""
    codes, scale, _ = opened("w", w, "lowrank")
    padded, copy = _PREPARE_LOWRANK.run((codes, scale), (None, True), stream)
    return _prepared("lowrank", padded, shape_of(codes)[1], scale if copy is None else copy)


def prepare_decoder_weight(u: Quantized, heads: int, *, stream: Stream = None) -> PreparedWeight:
    """Lays out u [H*L,D] once, which `decoder_tail` otherwise does in every call."""
    heads = checks.integer("heads", heads, 1, MAX_SIZE)
    codes, scale, prepared = opened("u", u, "decoder")
    padded, copy = _PREPARE_DECODER.run((codes, scale), (heads, prepared), stream)
    terms = shape_of(codes)[1] if prepared else shape_of(codes)[0] // heads
    return _prepared("decoder", padded, terms, scale if copy is None else copy)


def _prepared(kind: str, padded: Array, terms: int, scale: Any) -> PreparedWeight:
    return PreparedWeight(kind, Quantized(padded[:, :, :terms].swapaxes(1, 2), scale))


def opened(name: str, weight: Any, kind: str) -> tuple[Array, Any, bool]:
    """The codes, the scale, and whether the weight was prepared."""
    if not isinstance(weight, PreparedWeight):
        return *codes_and_scale(name, weight), False
    if weight.kind != kind:
        raise TypeError(f"{name}: expected a {kind} weight, got a prepared {weight.kind} weight")
    return *weight.operand, True


def weight_shape(weight: Layout, heads: int | None, prepared: bool) -> Shape:
    """As [head, term, column]. `heads` is None for w [H,E,L], and given for u [H*L,D]."""
    if heads is None or prepared:
        return checks.rank(weight, "H,E,L")
    rows, columns = checks.rank(weight, "H*L,D")
    return heads, rows // heads, columns


def check_weight(weight: Layout, heads: int | None, prepared: bool) -> None:
    rows = weight.shape[0]
    if heads is not None and prepared and rows != heads:
        raise ValueError(f"u: expected {heads} heads, got one prepared for {rows}")
    if heads is not None and rows % heads:
        raise ValueError(
            f"{weight.name}: expected rows that divide among {heads} heads, got {rows}"
        )


def by_head(weight: Layout, heads: int) -> Layout:
    """[H*L,D] as [H,L,D]; one that has its heads already, as it is."""
    if len(weight.shape) == 3:
        return weight
    (rows, columns), (by_row, by_column) = weight.shape, weight.strides
    return weight.view((heads, rows // heads, columns), (rows // heads * by_row, by_row, by_column))


def padded_shape(heads: int, terms: int, columns: int) -> Shape:
    """Of a weight's copy with dense terms, whose rows start at multiples of 16 bytes."""
    return heads, columns, round_up(terms, ALIGNMENT)


def relayout(script: Script, weight: Layout, padded: Layout) -> Layout:
    """Copies the weight into an array of `padded_shape`, and gives that with the weight's axes."""
    heads, terms, columns = weight.shape
    blocks = heads * ceil_div(columns, Relayout.side) * ceil_div(terms, Relayout.side)
    call = configs.RELAYOUT(source=weight.transposed(), target=padded, rows=columns, terms=terms)
    script.launch(Relayout(), blocks, call)
    return padded.view((heads, columns, terms), padded.strides).transposed()


class _Arguments(NamedTuple):
    codes: Layout
    scale: Scale
    padded: Layout
    scale_copy: Layout | None


class _Options(NamedTuple):
    heads: int | None
    prepared: bool


class _Prepare(Operation[_Arguments, _Options]):
    arguments, options = _Arguments, _Options
    results = "padded", "scale_copy"
    number_checks = {"scale": scale_number}

    def shapes(self, x: _Arguments, options: _Options) -> Sequence[Result | None]:
        padded = Result("...", padded_shape(*weight_shape(x.codes, *options)), INT8)
        return padded, Result("", (), FLOAT32) if isinstance(x.scale, Layout) else None

    def check(self, x: _Arguments, options: _Options) -> None:
        checks.dtype(x.codes, INT8)
        check_scale(x.scale)
        check_weight(x.codes, *options)

    def launches(self, script: Script, x: _Arguments, options: _Options) -> None:
        relayout(script, by_head(x.codes, x.padded.shape[0]), x.padded)
        if x.scale_copy:  # the kernel that settles a scale copies one that is given
            given = scale_param(x.scale)
            copy = configs.SETTLE(
                parts=None, divisor=1, given=given, scale=x.scale_copy, part_count=0
            )
            script.launch(Settle(maximum=False), 1, copy)

    def on_host(self, x: Any, options: _Options) -> Sequence[Array]:
        codes = host_by_head(x.codes, options.heads)
        padded = np.zeros(padded_shape(*codes.shape), INT8)
        padded[:, :, : codes.shape[1]] = codes.swapaxes(1, 2)
        return padded, host_scale(x.scale)


def host_by_head(weight: Array, heads: int | None) -> Array:
    if heads is None or weight.ndim == 3:
        return weight
    return weight.reshape(heads, len(weight) // heads, weight.shape[1])


_PREPARE_LOWRANK = _Prepare(codes="w.codes", scale="w.scale")
_PREPARE_DECODER = _Prepare(codes="u.codes", scale="u.scale")
