"""Random inputs for the delta-rule layer, its float64 results, and the errors that it may have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dragonrt.inputs.gdn import HEAD_SIZE, KEY_HEADS, VALUE_HEADS, Generator
from dragonrt.ops.gdn.layer.delta_layer import DeltaLayer, LayerResult
from dragonrt.reference import gdn_layer as reference
from dragonrt.reference.accuracy import error_limit, errors, gradient_error_limit
from dragonrt.reference.arrays import Array
from dragonrt.reference.gdn_layer import Gradients, Terms

_ROUNDINGS = 2  # the layer may err twice as much as the rule alone, since it rounds h and o
_GATES = "a", "b", "a_log", "dt_bias"
_CALL_KEYWORDS = "cu_seqlens", "split_sequence", "return_state", "out", "stream"


class Geometry(NamedTuple):
    key_heads: int = KEY_HEADS
    value_heads: int = VALUE_HEADS
    key_size: int = HEAD_SIZE
    value_size: int = HEAD_SIZE
    taps: int = 4
    by_channel: bool = False  # each key channel has a decay of its own

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


class LayerInputs(NamedTuple):
    """Its methods take the keywords of the layer and of its calls together."""

    x: Array
    a: Array
    b: Array
    z: Array
    conv_weight: Array
    conv_bias: Array
    a_log: Array
    dt_bias: Array
    gamma: Array
    history: Array
    initial_state: Array
    grad_output: Array
    grad_history: Array
    grad_state: Array
    key_heads: int

    @classmethod
    def random(
        cls,
        xp: Any,
        geometry: Geometry,
        batch: int,
        tokens: int,
        dtype: Any,
        sequences: int | None = None,
        seed: int = 0,
    ) -> "LayerInputs":
        """The heads forget at rates from about 0.01 to 1 a token."""
        key_heads, heads, key_size, size, taps, by_channel = geometry
        uniform, gates = Generator(xp, seed).uniform, (heads, key_size) if by_channel else (heads,)
        rows, channels = (batch, tokens, heads), geometry.channels
        count = batch if sequences is None else sequences
        histories, states = (count, channels, taps - 1), (count, heads, key_size, size)

        def narrow(reach: float, *shape: int) -> Array:
            return uniform(-reach, reach, *shape).astype(dtype)

        return cls(
            x=narrow(2, batch, tokens, channels),
            a=narrow(2, batch, tokens, *gates),
            b=narrow(2, *rows),
            z=narrow(2, *rows, size),
            conv_weight=narrow(0.5, channels, taps),
            conv_bias=narrow(0.2, channels),
            a_log=uniform(-4, 0, heads),
            dt_bias=uniform(-1, 1, *gates),
            gamma=uniform(0.5, 1.5, size).astype(dtype),
            history=narrow(2, *histories),
            initial_state=uniform(-0.1, 0.1, *states),
            grad_output=narrow(1, *rows, size),
            grad_history=narrow(1, *histories),
            grad_state=uniform(-1, 1, *states),
            key_heads=key_heads,
        )

    def as_in_training(self) -> "LayerInputs":
        """Without the bias and the states, as most models call it."""
        return self._replace(
            conv_bias=None, history=None, initial_state=None, grad_history=None, grad_state=None
        )

    def moved(self, move: Callable[[Array], Array]) -> "LayerInputs":
        arrays = zip(self._fields[:-1], self, strict=False)
        return self._replace(**{name: move(x) for name, x in arrays if x is not None})

    def forward(self, **options: Any) -> LayerResult:
        layer, keywords = self._layer(DeltaLayer, options)
        return layer.forward(*self[:4], **keywords)  # type: ignore[no-any-return]

    def backward(self, **options: Any) -> Gradients:
        layer, keywords = self._layer(DeltaLayer, options)
        return layer.backward(*self[:4], **self._given, **keywords)  # type: ignore[no-any-return]

    def expected(self, **options: Any) -> LayerResult:
        layer, keywords = self._layer(reference.Layer, options)
        return LayerResult(*layer.forward(*self[:4], **keywords)[:3])

    def expected_terms(self, **options: Any) -> Terms:
        layer, keywords = self._layer(reference.Layer, options)
        return layer.backward(*self[:4], **self._given, **keywords)  # type: ignore[no-any-return]

    @property
    def _given(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("grad_output", "grad_history", "grad_state")}

    def _layer(self, kind: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        keywords = {name: options.pop(name) for name in _CALL_KEYWORDS if name in options}
        weights = self.conv_weight, self.a_log, self.dt_bias, self.gamma
        layer = kind(*weights, key_heads=self.key_heads, conv_bias=self.conv_bias, **options)
        return layer, keywords | {"history": self.history, "initial_state": self.initial_state}


def output_limit(dtype: Any, precision: str = "highest") -> float:
    return _ROUNDINGS * error_limit(dtype, precision)


def gradient_limit(name: str, dtype: Any, precision: str = "highest") -> float:
    kind = "decay" if name in _GATES else "input"
    return _ROUNDINGS * gradient_error_limit(precision, dtype, kind)


def gradient_errors(found: Gradients, terms: Terms) -> dict[str, float]:
    """Relative L2 errors. A sum that cancels is held against the size of its terms."""
    result = {}
    for name, x, exact in zip(Gradients._fields, found, terms, strict=True):
        if name in ("a_log", "dt_bias"):
            total = exact.sum((0, 1))
            size = max(float((y * y).sum()) for y in (total, exact))
            squares = float(((x.astype(np.float64) - total) ** 2).sum())
            result[name] = (squares / size) ** 0.5 if size else squares
        elif exact is not None:
            result[name] = errors(x, exact).relative_l2
    return result
