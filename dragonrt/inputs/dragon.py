"""Inputs for recurrent attention and RWKV-8, with their float64 results and error limits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dragonrt.inputs.gdn import Generator
from dragonrt.ops.recurrent.attention import recurrent_attention, recurrent_attention_backward
from dragonrt.ops.rwkv8.recurrence import rwkv8, rwkv8_backward
from dragonrt.reference import recurrent as attention_reference
from dragonrt.reference import rwkv8 as rwkv8_reference
from dragonrt.reference.accuracy import error_limit, gradient_error_limit
from dragonrt.reference.arrays import Array, namespace
from dragonrt.runtime.dtypes import FLOAT32, DType


class Shape(NamedTuple):
    batch: int
    heads: int
    tokens: int
    latent: int
    embedding: int
    dtype: DType = FLOAT32
    value_heads: int = 1

    def __str__(self) -> str:
        sizes = " ".join(f"{letter}{n}" for letter, n in zip("BHTLE", self, strict=False))
        return sizes if self.dtype == FLOAT32 else f"{self.dtype} {sizes}"

    def of(self, name: str) -> tuple[int, ...]:
        """An argument's shape."""
        batch, heads, tokens, latent, embedding = self[:5]
        return {
            "query": (batch, heads, tokens, latent),
            "value": (batch, self.value_heads, tokens, embedding),
            "context": (batch, heads, tokens, embedding),
            "rho": (batch, heads, latent, embedding),
            "rho_norm": (batch, heads, latent),
        }[name.removeprefix("grad_")]


@dataclass(frozen=True)
class Recurrence:
    """One of the two. Its arrays go by the names of its arguments, and any that is optional may
    be missing."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    forward_in_arrays: Callable[..., tuple[Array, ...]]
    backward_in_arrays: Callable[..., tuple[Array, ...]]
    states: tuple[str, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        return "query", "value", "decay", *self.states

    def name(self, backward: bool) -> str:
        return (self.backward if backward else self.forward).__name__

    def random(self, xp: Any, shape: Shape, seed: int = 0, states: bool = True) -> dict[str, Array]:
        """With the gradients of the results. Attention gets values of both signs."""
        uniform, normalised = Generator(xp, seed).uniform, "rho_norm" in self.states
        ranges = {
            "query": (0, 1),
            "value": (0 if normalised else -1, 1),
            "grad_context": (-0.25, 0.25),
        }
        x = {name: uniform(*r, *shape.of(name)).astype(shape.dtype) for name, r in ranges.items()}
        decays = shape.of("rho_norm")[1:] if normalised else (shape.heads,)
        x["decay"] = uniform(0.75 if normalised else 0.97, 0.99, *decays)
        for name in self.states if states else ():
            x[name] = uniform(*((2, 4) if name == "rho_norm" else (-1, 2)), *shape.of(name))
            x[f"grad_{name}"] = uniform(-0.01, 0.01, *shape.of(name))
        return x

    def call(self, x: dict[str, Array], backward: bool = False, **options: Any) -> dict[str, Array]:
        """dragonrt's results, less those that are None."""
        arrays = x if backward else {name: x[name] for name in self.inputs if name in x}
        results = (self.backward if backward else self.forward)(**arrays, **options)
        return {name: result for name, result in results._asdict().items() if result is not None}

    def in_arrays(
        self, x: dict[str, Array], backward: bool = False, dtype: Any = np.float64
    ) -> dict[str, Array]:
        """The same in array operations."""
        names = self.inputs
        if backward:
            names = *names, "grad_context", *(f"grad_{name}" for name in self.states)
        arrays = self.completed(x, names, dtype)
        if backward:
            return dict(zip(self.inputs, self.backward_in_arrays(*arrays), strict=True))
        return dict(zip(("context", *self.states), self.forward_in_arrays(*arrays), strict=True))

    def completed(self, x: dict[str, Array], names: tuple[str, ...], dtype: Any) -> list[Array]:
        xp, (batch, heads, tokens, latent) = namespace(x["query"]), x["query"].shape
        shape = Shape(batch, heads, tokens, latent, x["value"].shape[3])

        def default(name: str) -> Array:
            return xp.ones(heads, dtype) if name == "decay" else xp.zeros(shape.of(name), dtype)

        return [x[name].astype(dtype, copy=False) if name in x else default(name) for name in names]

    def limits(self, dtype: DType, backward: bool, precision: str = "highest") -> dict[str, float]:
        if not backward:
            return dict.fromkeys(("context", *self.states), error_limit(dtype, precision))
        decay = "channel decay" if "rho_norm" in self.states else "decay"
        kinds = {name: decay if name == "decay" else "input" for name in self.inputs}
        return {name: gradient_error_limit(precision, dtype, of) for name, of in kinds.items()}


ATTENTION = Recurrence(
    recurrent_attention,
    recurrent_attention_backward,
    attention_reference.chunk_form,
    attention_reference.backward,
    ("rho",),
)
RWKV8 = Recurrence(
    rwkv8, rwkv8_backward, rwkv8_reference.token_loop, rwkv8_reference.backward, ("rho", "rho_norm")
)


def sawtooth(xp: Any, shape: Shape) -> dict[str, Array]:
    """Attention's benchmark inputs, which no seed changes."""

    def ramp(name: str, period: int, lowest: float) -> Array:
        tooth = (xp.arange(period) / period + lowest).astype(shape.dtype)
        size = int(np.prod(shape.of(name)))
        return xp.tile(tooth, -(-size // period))[:size].reshape(shape.of(name))

    return {
        "query": ramp("query", 97, 0.01),
        "value": ramp("value", 53, 0.02),
        "grad_context": ramp("context", 31, -0.25),
        "decay": (0.99 - 0.01 * xp.arange(shape.heads)).astype(FLOAT32),
        "rho": xp.zeros(shape.of("rho"), FLOAT32),
    }
