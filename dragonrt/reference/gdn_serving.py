"""The GDN layer's convolution, gates and decoding step, computed in `dtype` on valid arguments."""

from typing import Any

import numpy as np

from dragonrt.reference import gdn
from dragonrt.reference.arrays import Array, namespace


def gates(
    a: Array, b: Array, a_log: Array, dt_bias: Array, dtype: Any = np.float64
) -> tuple[Array, Array]:
    xp = namespace(a)
    a, b, a_log, dt_bias = (x.astype(dtype) for x in (a, b, a_log, dt_bias))
    with np.errstate(invalid="ignore"):
        return -xp.exp(a_log) * xp.logaddexp(a + dt_bias, 0), gdn.sigmoid(b)


def conv(
    x: Array,
    weight: Array,
    history: Array,
    key_heads: int,
    head_size: int,
    eps: float = 1e-5,
    slots: Array = None,
    dtype: Any = np.float64,
) -> Array:
    """For a batch. Updates `history` in place."""
    xp, (batch, tokens, _), taps = namespace(x), x.shape, weight.shape[1]
    rows, places = _inside(xp.arange(batch) if slots is None else slots, len(history))
    past = history[places].swapaxes(1, 2).astype(dtype)
    inputs, weight = xp.concatenate([past, x[rows].astype(dtype)], axis=1), weight.astype(dtype)
    y = sum(inputs[:, tap : tap + tokens] * weight[:, tap] for tap in range(taps))
    y *= gdn.sigmoid(y)
    for start in range(0, 2 * key_heads * head_size, head_size):
        row = y[..., start : start + head_size]
        row /= xp.sqrt((row * row).sum(-1, keepdims=True) + eps)
    history[places] = inputs[:, tokens:].swapaxes(1, 2).astype(history.dtype)
    result = xp.zeros(x.shape, dtype)
    result[rows] = y
    return result


def step(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    slots: Array = None,
    write_slots: Array = None,
    a_log: Array = None,
    dt_bias: Array = None,
    z: Array = None,
    gamma: Array = None,
    eps: float = 1e-6,
    gate: str = "silu",
    dtype: Any = np.float64,
    **options: Any,
) -> Array:
    """Updates `state` in place. `options` are those of `gdn.gated_delta_rule`."""
    xp, (batch, tokens, *_) = namespace(v), v.shape
    slots = xp.arange(batch) if slots is None else slots
    rows, places = _inside(slots, len(state))
    targets = (slots if write_slots is None else write_slots)[rows]
    if a_log is not None:
        g, beta = gates(g, beta, a_log, dt_bias, dtype)
    carried, output = state[places], xp.zeros(v.shape, dtype)

    def write(entries: Array) -> None:
        written, places = _inside(entries, len(state))
        state[places] = carried[written].astype(state.dtype)

    for t in range(tokens):
        token = (x[rows, t : t + 1] for x in (q, k, v, g, beta))
        output[rows, t : t + 1], carried = gdn.gated_delta_rule(
            *token, initial_state=carried, form=gdn.token_loop, dtype=dtype, **options
        )
        if targets.ndim == 2:
            write(targets[:, t])
    if targets.ndim == 1:
        write(targets)
    if z is not None:
        output[rows] = gdn.norm_and_gate(output[rows], z[rows], gamma, eps, gate)
    return output


def _inside(slots: Array, size: int) -> tuple[Array, Array]:
    """The rows whose slot lies in the pool, and those slots."""
    (rows,) = ((slots >= 0) & (slots < size)).nonzero()
    return rows, slots[rows]
