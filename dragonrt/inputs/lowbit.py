"""The low-bit suite's arrays: two waves over each array's flat index, so that no seed matters."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dragonrt import lowbit
from dragonrt.reference import lowbit as reference
from dragonrt.runtime.layout import Array

_PHASES = {"x": 0.2, "w": 0.7, "y": 0.5, "u": 1.0, "up": 1.4, "down": 1.7, "rho": 2.1}
_PIECE = 1 << 24


@dataclass(frozen=True)
class Sizes:
    tokens: int
    latent: int
    batch: int = 8
    heads: int = 4
    embedding: int = 256

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """`up` and `down` are the gradients of the lowrank projection and of the decoder tail."""
        narrow = self.batch, 1, self.tokens, self.embedding
        wide = self.batch, self.heads, self.tokens, self.latent
        return {
            "x": narrow,
            "down": narrow,
            "y": wide,
            "up": wide,
            "w": (self.heads, self.embedding, self.latent),
            "u": (self.heads * self.latent, self.embedding),
            "rho": (self.batch, self.heads, 128, 128),
        }

    @property
    def operations(self) -> int:
        """Of each product and each gradient."""
        return 2 * math.prod(self.shapes["y"]) * self.embedding


SIZES = {"compact": Sizes(128, 128), "full": Sizes(512, 8192)}


def waves(xp: Any, shape: tuple[int, ...], phase: float) -> Array:
    flat = xp.empty(math.prod(shape), np.float32)
    for start in range(0, flat.size, _PIECE):
        i = xp.arange(start, min(start + _PIECE, flat.size), dtype=np.float64)
        flat[start : start + _PIECE] = 0.5 * xp.sin(0.173 * i + phase) + 0.25 * xp.cos(
            0.117 * i + phase
        )
    return flat.reshape(shape)


class Layer:
    """Arrays by name, made on first use: codes for x, w, y and u, floats for the rest."""

    def __init__(self, xp: Any, sizes: Sizes) -> None:
        self.xp, self.sizes = xp, sizes
        self.get = functools.cache(self._make)

    def _make(self, name: str) -> Any:
        values = waves(self.xp, self.sizes.shapes[name], _PHASES[name])
        return lowbit.quantize(values, calibration="mean") if len(name) == 1 else values

    def floats(self, name: str, dtype: Any = np.float32) -> Array:
        """Dequantised, with u as [H,L,D]."""
        value = self.get(name)
        if not isinstance(value, lowbit.Quantized):
            return value.astype(dtype, copy=False)
        wide = (
            lowbit.dequantize(value)
            if dtype == np.float32
            else value.codes * value.scale.astype(dtype)
        )
        return wide.reshape(self.sizes.heads, -1, self.sizes.embedding) if name == "u" else wide

    def prepared(self, name: str) -> lowbit.PreparedWeight:
        if name == "w":
            return lowbit.prepare_lowrank_weight(self.get("w"))
        return lowbit.prepare_decoder_weight(self.get("u"), self.sizes.heads)


@dataclass(frozen=True)
class Operation:
    """A product of two of a layer's arrays; `result` names one of the result's shape."""

    name: str
    left: str
    right: str
    result: str

    @property
    def is_forward(self) -> bool:
        return "grad" not in self.name

    def moved_bytes(self, sizes: Sizes) -> int:
        count = {name: math.prod(shape) for name, shape in sizes.shapes.items()}
        inputs = sum(count[name] * (1 if len(name) == 1 else 4) for name in (self.left, self.right))
        return inputs + 4 * count[self.result]

    def call(self, layer: Layer, right: Any = None, **options: Any) -> Array:
        """dragonrt's function; `right` takes the place of the layer's own second array."""
        heads = {"lowrank_grad_input": [1], "decoder_tail_grad_input": [layer.sizes.heads]}
        arguments = layer.get(self.left), right or layer.get(self.right), *heads.get(self.name, [])
        return getattr(lowbit, self.name)(*arguments, **options)

    def on_floats(self, sizes: Sizes, left: Array, right: Array) -> Array:
        function = {
            "lowrank_projection": reference.lowrank,
            "decoder_tail": reference.decoder_tail,
            "lowrank_grad_input": functools.partial(reference.lowrank_grad_input, input_heads=1),
            "decoder_tail_grad_input": reference.decoder_tail_grad_input,
        }.get(self.name, reference.grad_weight)
        return function(left, right).reshape(sizes.shapes[self.result])  # type: ignore[operator]

    def expected(self, layer: Layer) -> Array:
        left, right = (layer.floats(name, np.float64) for name in (self.left, self.right))
        return self.on_floats(layer.sizes, left, right)


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation("lowrank_projection", "x", "w", "y"),
        Operation("decoder_tail", "y", "u", "x"),
        Operation("lowrank_grad_input", "up", "w", "x"),
        Operation("lowrank_grad_weight", "x", "up", "w"),
        Operation("decoder_tail_grad_input", "down", "u", "y"),
        Operation("decoder_tail_grad_weight", "y", "down", "u"),
    )
}
