"""The gradients of the gated delta rule.

`token_loop` and `chunk_form` serve one chunk. They take q, k [B,H,T,K], v [B,H,T,V], g, beta
[B,H,T,1] and the state before it, then the gradients of its unscaled output and of the state after
it, and return the gradients of the first six. Only the states between chunks are kept.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from dragonrt.reference import gdn
from dragonrt.reference.arrays import Array, namespace

Form: TypeAlias = Callable[..., tuple[Array, ...]]


def token_loop(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, grad: Array, later: Array
) -> tuple[Array, ...]:
    """The definition."""
    xp, history = namespace(v), []
    for t in range(v.shape[2]):
        now = np.s_[:, :, t : t + 1]
        decayed = xp.exp(g[now]) * state
        error = v[now] - k[now] @ decayed
        state = decayed + _transposed(k[now]) * (beta[now] * error)
        history.append((now, decayed, error))
    dq, dk, dv, dg, dbeta = (xp.empty_like(x) for x in (q, k, v, g, beta))
    for now, decayed, error in reversed(history):
        delta = beta[now] * error
        dq[now] = grad[now] @ _transposed(decayed + _transposed(k[now]) * delta)
        later = later + _transposed(q[now]) * grad[now]
        sent = k[now] @ later
        dv[now], dbeta[now] = beta[now] * sent, _dot(sent, error)
        dk[now] = delta @ _transposed(later) - dv[now] @ _transposed(decayed)
        later = later - _transposed(k[now]) * dv[now]
        dg[now] = (later * decayed).sum((2, 3), keepdims=True)
        later = xp.exp(g[now]) * later
    return dq, dk, dv, dg, dbeta, later


def chunk_form(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, grad: Array, later: Array
) -> tuple[Array, ...]:
    """The same function as matrix products."""
    xp = namespace(v)
    from_start, between = gdn.decays(g)
    chunk_decay, to_end = from_start[:, :, -1:], _transposed(between[:, :, -1:])
    reads, writes = between * (q @ _transposed(k)), xp.tril(between * (k @ _transposed(k)), -1)
    inverse = gdn.invert_unit_lower(beta * writes)

    unexplained = v - from_start * (k @ state)
    delta = inverse @ (beta * unexplained)
    sent = _transposed(inverse) @ (_transposed(reads) @ grad + to_end * (k @ later))
    dv, dbeta = beta * sent, _dot(sent, unexplained - writes @ delta)

    # Row t reads what column s wrote, with its query and with its key.
    by_query, by_key = grad @ _transposed(delta), -xp.tril(dv @ _transposed(delta), -1)
    dq, dk_read = from_start * (grad @ _transposed(state)), -from_start * (dv @ _transposed(state))
    dk_write = to_end * (delta @ _transposed(later))

    # g_t weighs each path from a write before t to a read from t on. The incoming state is written
    # before the first token and the outgoing one read after the last. No term cancels another.
    paths = by_query * reads + by_key * writes
    ends = _dot(q, dq) + _dot(k, dk_read)
    from_on = xp.triu(xp.ones(paths.shape[2:], v.dtype))
    dg = xp.tril(from_on @ paths, -1).sum(3, keepdims=True) + from_on @ ends
    dg += (1 - from_on) @ _dot(k, dk_write) + chunk_decay * (state * later).sum(
        (2, 3), keepdims=True
    )

    by_query, by_key = between * by_query, between * by_key
    dq += by_query @ k
    dk = dk_read + dk_write + _transposed(by_query) @ q + (by_key + _transposed(by_key)) @ k
    later = (
        chunk_decay * later
        + _transposed(q) @ (from_start * grad)
        - _transposed(k) @ (from_start * dv)
    )
    return dq, dk, dv, dg, dbeta, later


def gated_delta_rule_backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    grad_output: Array,
    *,
    grad_state: Array = None,
    scale: float | None = None,
    initial_state: Array = None,
    cu_seqlens: Any = None,
    normalize_qk: bool = False,
    head_map: str = "grouped",
    state_layout: str = "kv",
    form: Form = chunk_form,
    dtype: Any = np.float64,
) -> tuple[Array, ...]:
    """`dragonrt.gated_delta_rule_backward` computed in `dtype`, on valid arguments."""
    xp = namespace(v)
    (key_heads, key_size), (batch, tokens, heads, value_size) = k.shape[2:], v.shape
    scale = key_size**-0.5 if scale is None else scale
    sequences: list[tuple[slice, int, int]] = [(slice(None), 0, tokens)]
    if cu_seqlens is not None:
        bounds = pairwise(map(int, cu_seqlens))
        sequences = [(slice(n, n + 1), *pair) for n, pair in enumerate(bounds)]
    shape = batch if cu_seqlens is None else len(sequences), heads, key_size, value_size
    first, carried = (
        xp.zeros(shape, dtype)
        if x is None
        else gdn.in_layout(x, state_layout).astype(dtype, order="C")
        for x in (initial_state, grad_state)
    )
    key_head = gdn.key_head_of(xp.arange(heads), key_heads, head_map)
    readers = xp.argsort(key_head).reshape(key_heads, -1)
    dq, dk, dv, dg, dbeta = (xp.zeros(x.shape, dtype) for x in (q, k, v, g, beta))

    def inputs(chunk: slice) -> list[Array]:
        qc, kc, *rest = (x[:, chunk].astype(dtype) for x in (q, k, v, g, beta))
        if normalize_qk:
            qc, kc = qc / gdn.row_norms(qc), kc / gdn.row_norms(kc)
        return [qc[:, :, key_head], kc[:, :, key_head], *rest]

    for rows, start, end in sequences:
        chunks = [slice(t, min(t + gdn.CHUNK, end)) for t in range(start, end, gdn.CHUNK)]
        states = [first[rows]]
        for chunk in chunks[:-1]:
            states.append(gdn.chunk_form(*inputs(chunk), states[-1])[1])  # type: ignore[call-arg]
        for chunk in reversed(chunks):
            grad = scale * grad_output[:, chunk].astype(dtype)
            *arrays, grad = (_by_head(x) for x in (*inputs(chunk), grad))
            *found, carried[rows] = form(*arrays, states.pop(), grad, carried[rows])
            found = [x.swapaxes(1, 2) for x in found]
            for total, x, part in ((dq, q, found[0]), (dk, k, found[1])):
                part = part[:, :, readers].sum(3)
                total[:, chunk] = _through_norm(x[:, chunk], part) if normalize_qk else part
            dv[:, chunk], dg[:, chunk], dbeta[:, chunk] = found[2], *(x[..., 0] for x in found[3:])
    dstate = None if initial_state is None else gdn.in_layout(carried, state_layout)
    return dq, dk, dv, dg, dbeta, dstate


def _through_norm(x: Array, grad: Array) -> Array:
    x = x.astype(grad.dtype)
    norm = gdn.row_norms(x)
    return (grad - x / norm * _dot(x / norm, grad)) / norm


def _by_head(x: Array) -> Array:
    return (x if x.ndim == 4 else x[..., None]).swapaxes(1, 2)


def _transposed(x: Array) -> Array:
    return x.swapaxes(-2, -1)


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(-1, keepdims=True)
