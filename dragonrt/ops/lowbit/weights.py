"""Weights as the products see them, [head, term, column], and their layout for the forward pass."""

import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dragonrt.ops import checks
from dragonrt.ops.lowbit.configs import Relayout
from dragonrt.ops.lowbit.operands import Quantized, Scale, take_quantized
from dragonrt.ops.matmul.product import MAX_SIZE
from dragonrt.ops.sizes import ceil_div, round_up
from dragonrt.runtime.arrays import ALIGNMENT, Layout, Tensor, dense_layout
from dragonrt.runtime.device import Device, Stream
from dragonrt.runtime.dtypes import FLOAT32, INT8


@dataclass(frozen=True, eq=False)
class PreparedWeight:
    """A copy of w [H,E,L] or u [H*L,D], laid out for the kernels. Opaque, and not for storing."""

    kind: str
    _quantized: Quantized = field(repr=False)  # [head, term, column], with dense terms


class Weight(NamedTuple):
    codes: Tensor
    scale: Scale


def prepare_lowrank_weight(w: Quantized, *, stream: Stream = None) -> PreparedWeight:
    """Lays out w [H,E,L] once, which `lowrank_projection` otherwise does in every call."""
    return _prepare("lowrank", take_lowrank_weight(w), stream)


def prepare_decoder_weight(u: Quantized, heads: int, *, stream: Stream = None) -> PreparedWeight:
    """Lays out u [H*L,D] once, which `decoder_tail` otherwise does in every call."""
    return _prepare("decoder", take_decoder_weight(u, heads), stream)


def take_lowrank_weight(w: Any) -> Weight:
    weight = Weight(*take_quantized("w", _opened("w", w, "lowrank")))
    checks.rank("w", weight.codes.layout, "H,E,L")
    return weight


def take_decoder_weight(u: Any, heads: int) -> Weight:
    heads = checks.integer("heads", heads, 1, MAX_SIZE)
    codes, scale = take_quantized("u", _opened("u", u, "decoder"))
    if not isinstance(u, PreparedWeight):
        return Weight(split_heads("u", codes, heads), scale)
    if codes.layout.shape[0] != heads:
        raise ValueError(f"u: expected {heads} heads, got one prepared for {codes.layout.shape[0]}")
    return Weight(codes, scale)


def split_heads(name: str, matrix: Tensor, heads: int) -> Tensor:
    """[H*L,D] as [H,L,D]."""
    rows, columns = checks.rank(name, matrix.layout, "H*L,D")
    if rows % heads:
        raise ValueError(f"{name}: expected rows that divide among {heads} heads, got {rows}")
    by_row, by_column = matrix.layout.strides
    shape = heads, rows // heads, columns
    layout = matrix.layout.view(shape, (shape[1] * by_row, by_row, by_column))
    return Tensor(
        matrix.address, layout, matrix.array if layout.device else matrix.array.reshape(shape)
    )


class TermsDense:
    """Copies a weight so that its terms are dense. `layout` is the copy's, with the same axes."""

    def __init__(self, device: Device, weight: Layout) -> None:
        heads, terms, columns = weight.shape
        self._device, self._source = device, weight.transposed()
        self._padded = dense_layout(device, (heads, columns, round_up(terms, ALIGNMENT)), INT8)
        self.layout = self._padded.view(self._source.shape, self._padded.strides).transposed()
        blocks = heads * ceil_div(columns, Relayout.side) * ceil_div(terms, Relayout.side)
        self._launch = device.prepare(Relayout(), blocks)

    def enqueue(self, stream: int, address: int) -> Tensor:
        """Returns the padded array [head, column, term]."""
        copy = self._device.empty(self._padded)
        views = address, *self._source.strides, copy.address, *self._padded.strides
        self._launch(stream, struct.pack("=Q3qQ3q2i", *views, *self._source.shape[1:]))
        return copy


def _opened(name: str, weight: Any, kind: str) -> Any:
    if not isinstance(weight, PreparedWeight):
        return weight
    if weight.kind != kind:
        raise TypeError(f"{name}: expected a {kind} weight, got a prepared {weight.kind} weight")
    return weight._quantized


def _prepare(kind: str, weight: Weight, stream: Stream) -> PreparedWeight:
    codes, scale = weight
    device, terms = codes.layout.device, codes.layout.shape[1]
    if device is None:
        transposed = codes.array.swapaxes(1, 2).copy()
        return PreparedWeight(kind, Quantized(transposed.swapaxes(1, 2), scale.on_host()))
    copier = TermsDense(device, codes.layout)
    with device.on(stream) as handle:
        transposed = copier.enqueue(handle, codes.address).array[:, :, :terms]
        kept_scale: Any = scale.value
        if scale.tensor:
            kept_scale = device.empty(dense_layout(device, (), FLOAT32)).array
            kept_scale[...] = scale.tensor.array.reshape(())
    return PreparedWeight(kind, Quantized(transposed.swapaxes(1, 2), kept_scale))
