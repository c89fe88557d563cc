"""The GDN layer's convolution and decoding step on pools, in `dtype` and on valid arguments."""

from typing import Any

import numpy as np

from dragonrt.reference import gdn, gdn_parts
from dragonrt.reference.arrays import Array, namespace


def conv(
    x: Array,
    weight: Array,
    history: Array,
    key_heads: int,
    head_size: int,
    eps: float = 1e-5,
    slots: Array = None,
    dtype: Any = np.float64,
    *,
    bias: Array = None,
    cu_seqlens: Any = None,
    write_slots: Array = None,
) -> Array:
    """For a batch. Updates `history` in place."""
    convolution = gdn_parts.Convolution(weight, bias, head_size, 2 * key_heads, eps)
    result, length = namespace(x).zeros(x.shape, dtype), history.shape[2]
    for n, tokens in enumerate(gdn_parts.sequences(x, cu_seqlens)):
        slot = n if slots is None else int(slots[n])
        if not 0 <= slot < len(history):
            continue
        inputs = gdn_parts.with_history(history[slot], x[tokens], dtype)
        result[tokens] = convolution.forward(inputs)
        if write_slots is not None and write_slots.ndim == 2:
            targets = list(enumerate(write_slots[tokens].tolist(), 1))
        else:
            targets = [(len(x[tokens]), slot if write_slots is None else int(write_slots[n]))]
        for done, target in targets:
            if 0 <= target < len(history):
                history[target] = inputs[done : done + length].T.astype(history.dtype)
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
        g, beta = gdn_parts.gates(g, beta, a_log, dt_bias, dtype)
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
