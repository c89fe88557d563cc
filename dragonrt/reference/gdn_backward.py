"""The gradients of the gated delta rule.

`token_loop` and `chunk_form` serve one chunk. They take q, k [B,H,T,K], v [B,H,T,V], g [B,H,T,1] or
[B,H,T,K], beta [B,H,T,1] and the state before it, then the gradients of its unscaled output and of
the state after it, and return the gradients of the first six. Only the states between chunks are
kept.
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
        decayed = xp.exp(_transposed(g[now])) * state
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
        dg[now] = _by_gate(_transposed(_dot(later, decayed)), g)
        later = xp.exp(_transposed(g[now])) * later
    return dq, dk, dv, dg, dbeta, later


def chunk_form(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, grad: Array, later: Array
) -> tuple[Array, ...]:
    """The same function as matrix products."""
    xp = namespace(v)
    decays = gdn.Decays(g)
    from_start, to_end = decays.from_start, decays.to_end
    reads, writes = decays.dots(q, k), xp.tril(decays.dots(k, k), -1)
    inverse = gdn.invert_unit_lower(beta * writes)

    unexplained = v - (from_start * k) @ state
    delta = inverse @ (beta * unexplained)
    sent = _transposed(inverse) @ (_transposed(reads) @ grad + (to_end * k) @ later)
    dv, dbeta = beta * sent, _dot(sent, unexplained - writes @ delta)

    # Row t reads what column s wrote, with its query and with its key.
    by_query, by_key = grad @ _transposed(delta), -xp.tril(dv @ _transposed(delta), -1)
    dq, dk_read = from_start * (grad @ _transposed(state)), -from_start * (dv @ _transposed(state))
    dk_write = to_end * (delta @ _transposed(later))
    to_query, to_key = (decays.between * x[..., None] for x in (by_query, by_key))
    if decays.by_channel:
        readers, keys = to_query * q[:, :, :, None] + to_key * k[:, :, :, None], k[:, :, None]
        paths, inner_dq = readers * keys, (to_query * keys).sum(3)
        inner_dk = readers.sum(2) + (to_key * keys).sum(3)
    else:
        to_query, to_key = to_query[..., 0], to_key[..., 0]
        paths, inner_dq = (by_query * reads + by_key * writes)[..., None], to_query @ k
        inner_dk = _transposed(to_query) @ q + (to_key + _transposed(to_key)) @ k

    # g_t weighs each path from a write before t to a read from t on. The incoming state is written
    # before the first token and the outgoing one read after the last. No term cancels another.
    before = xp.tri(v.shape[2], k=-1, dtype=v.dtype)
    dg = xp.where(before[:, :, None] > 0, paths[:, :, ::-1].cumsum(2)[:, :, ::-1], 0).sum(3)
    dg += (1 - before) @ _by_gate(q * dq + k * dk_read, g) + before @ _by_gate(k * dk_write, g)
    dg += _by_gate(_transposed(decays.whole * _dot(state, later)), g)

    later = decays.whole * later + _transposed(from_start * q) @ grad
    later -= _transposed(from_start * k) @ dv
    return dq + inner_dq, dk_read + dk_write + inner_dk, dv, dg, dbeta, later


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
    gradients = [xp.zeros(x.shape, dtype) for x in (q, k, v, g, beta)]
    g, beta, dq, dk, dv, dg, dbeta = map(gdn.with_channels, (g, beta, *gradients))

    def inputs(chunk: slice) -> list[Array]:
        qc, kc, *rest = (x[:, chunk].astype(dtype) for x in (q, k, v, g, beta))
        if normalize_qk:
            qc, kc = qc / gdn.row_norms(qc), kc / gdn.row_norms(kc)
        return [qc[:, :, key_head], kc[:, :, key_head], *rest]

    for rows, start, end in sequences:
        chunks = gdn.chunks(start, end, g.shape[3])
        states = [first[rows]]
        for chunk in chunks[:-1]:
            states.append(gdn.chunk_form(*inputs(chunk), states[-1])[1])  # type: ignore[call-arg]
        for chunk in reversed(chunks):
            grad = scale * grad_output[:, chunk].astype(dtype)
            *arrays, grad = (x.swapaxes(1, 2) for x in (*inputs(chunk), grad))
            *found, carried[rows] = form(*arrays, states.pop(), grad, carried[rows])
            found = [x.swapaxes(1, 2) for x in found]
            for total, x, part in ((dq, q, found[0]), (dk, k, found[1])):
                part = part[:, :, readers].sum(3)
                total[:, chunk] = _through_norm(x[:, chunk], part) if normalize_qk else part
            dv[:, chunk], dg[:, chunk], dbeta[:, chunk] = found[2:]
    dstate = None if initial_state is None else gdn.in_layout(carried, state_layout)
    return *gradients, dstate


def _through_norm(x: Array, grad: Array) -> Array:
    x = x.astype(grad.dtype)
    norm = gdn.row_norms(x)
    return (grad - x / norm * _dot(x / norm, grad)) / norm


def _by_gate(x: Array, g: Array) -> Array:
    """Terms by key channel, summed over those that share a gate."""
    return x if g.shape[-1] > 1 else x.sum(-1, keepdims=True)


def _transposed(x: Array) -> Array:
    return x.swapaxes(-2, -1)


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(-1, keepdims=True)
