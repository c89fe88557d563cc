"""Random inputs for the GDN operations, and their float64 results."""

from typing import Any, NamedTuple

import numpy as np

from dragonrt.reference import gdn as reference
from dragonrt.reference.arrays import Array, namespace

KEY_HEADS, VALUE_HEADS, HEAD_SIZE = 16, 48, 128
HEADS = {"key_heads": KEY_HEADS, "value_heads": VALUE_HEADS, "head_size": HEAD_SIZE}
_SEGMENT = 512  # tokens widened to float64 at a time


def random_offsets(tokens: int, sequences: int) -> list[int]:
    """Cuts the tokens at random places, always the same ones."""
    cuts = np.random.default_rng(0).choice(tokens, min(sequences - 1, tokens), replace=False)
    return [0, *sorted(cuts.tolist()), tokens]


class DeltaRuleInputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    state: Array

    def expected(self, **options: Any) -> dict[str, Array]:
        output, state = namespace(self.v).empty(self.v.shape, np.float64), self.state
        for start in range(0, self.v.shape[1], _SEGMENT):
            part = np.s_[:, start : start + _SEGMENT]
            output[part], state = reference.gated_delta_rule(
                *(x[part] for x in self[:5]), initial_state=state, **options
            )
        return {"output": output, "state": state}


class RecurrenceInputs(NamedTuple):
    state: Array
    h: Array
    g: Array
    beta: Array
    z: Array
    gamma: Array

    def expected(self, **options: Any) -> dict[str, Array]:
        y, state = namespace(self.z).empty(self.z.shape, np.float64), self.state
        for start in range(0, len(y), _SEGMENT):
            part = np.s_[start : start + _SEGMENT]
            y[part], state = reference.gdn_recurrence(
                state,
                self.h[part],
                self.g[part],
                self.beta[part],
                self.z[part],
                self.gamma,
                **options,
            )
        return {"y": y, "state": state}


class Generator:
    """Draws on the device of `xp`. With `by_channel`, each key channel has a decay of its own."""

    def __init__(
        self,
        xp: Any,
        seed: int,
        key_heads: int = KEY_HEADS,
        value_heads: int = VALUE_HEADS,
        key_size: int = HEAD_SIZE,
        value_size: int = HEAD_SIZE,
        *,
        by_channel: bool = False,
    ) -> None:
        self._xp, self._gates = xp, (value_heads, key_size) if by_channel else (value_heads,)
        self._random = xp.random.default_rng(seed)
        self._keys, self._values = (key_heads, key_size), (value_heads, value_size)

    def delta_rule(
        self, batch: int, tokens: int, dtype: Any, decay: bool = True
    ) -> DeltaRuleInputs:
        heads, value_size = self._values
        q, k = (self._unit_rows(batch, tokens, *self._keys).astype(dtype) for _ in range(2))
        v = self.uniform(-0.5, 0.5, batch, tokens, *self._values).astype(dtype)
        g = self.uniform(-0.32, -0.02, batch, tokens, *self._gates) * np.float32(decay)
        beta = 1 / (1 + self._xp.exp(self.uniform(-2, 2, batch, tokens, heads)))
        state = self.uniform(-0.05, 0.05, batch, heads, self._keys[1], value_size)
        return DeltaRuleInputs(q, k, v, g, beta, state)

    def recurrence(self, tokens: int, dtype: Any = np.float32) -> RecurrenceInputs:
        x = self.delta_rule(1, tokens, dtype)
        rows = self._xp.concatenate([x.q[0], x.k[0], x.v[0]], axis=1)
        h = rows.reshape(tokens, rows.shape[1] * rows.shape[2])
        z = self.uniform(-1, 1, tokens, *self._values).astype(dtype, copy=False)
        gamma = self.uniform(0.5, 2.5, self._values[1])
        return RecurrenceInputs(x.state[0].swapaxes(0, 1).copy(), h, x.g[0], x.beta[0], z, gamma)

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        x = self._random.random(shape, dtype=np.float32)
        x *= high - low
        x += low
        return x

    def _unit_rows(self, *shape: int) -> Array:
        x = self.uniform(-0.5, 0.5, *shape)
        return x / self._xp.sqrt((x * x).sum(-1, keepdims=True))
