"""Recurrent attention, on query [B,H,T,L], value [B,1 or H,T,E], decay [H] and rho [B,H,L,E].

Each function computes in the type of its arguments, which is one for all.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dragonrt.reference.arrays import Array, namespace

CHUNK = 256


def token_loop(query: Array, value: Array, decay: Array, rho: Array) -> tuple[Array, Array]:
    """The definition. Returns the context and the final state."""
    context = namespace(query).empty((*query.shape[:3], value.shape[3]), query.dtype)
    for t in range(query.shape[2]):
        q = query[:, :, t, :, None]
        context[:, :, t] = (q * rho).sum(2)
        rho = decay[:, None, None] * (rho + q * value[:, :, t, None])
    return context, rho


class _Weights(NamedTuple):
    """A chunk's powers of the decay, or their derivatives."""

    from_start: Array  # d^t
    between: Array  # d^(t - s) for s < t
    to_end: Array  # d^(n - s)
    chunk_decay: Array  # d^n

    @classmethod
    def of(cls, decay: Array, n: int, function: Callable[[Array, Array], Array]) -> "_Weights":
        xp = namespace(decay)
        t = xp.arange(n, dtype=decay.dtype)[:, None]
        exponents = t, xp.maximum(t - t.T, 0), n - t, xp.full((1, 1), n, decay.dtype)
        from_start, between, to_end, chunk_decay = (
            function(decay[:, None, None], k) for k in exponents
        )
        return cls(from_start, between * (t > t.T), to_end, chunk_decay)


def _power(decay: Array, exponent: Array) -> Array:
    return decay**exponent


def _derivative(decay: Array, exponent: Array) -> Array:
    return exponent * decay ** namespace(decay).maximum(exponent - 1, 0)


def _chunks(tokens: int) -> list[tuple[slice, ...]]:
    return [np.s_[:, :, start : start + CHUNK] for start in range(0, tokens, CHUNK)]


def _transposed(x: Array) -> Array:
    return x.swapaxes(-1, -2)


def _advance(rho: Array, q: Array, v: Array, w: _Weights) -> Array:
    return w.chunk_decay * rho + _transposed(q) @ (w.to_end * v)


def chunk_form(query: Array, value: Array, decay: Array, rho: Array) -> tuple[Array, Array]:
    """The same function as matrix products over 256 tokens at a time."""
    context = namespace(query).empty((*query.shape[:3], value.shape[3]), query.dtype)
    for chunk in _chunks(query.shape[2]):
        q, v = query[chunk], value[chunk]
        w = _Weights.of(decay, q.shape[2], _power)
        context[chunk] = w.from_start * (q @ rho) + (w.between * (q @ _transposed(q))) @ v
        rho = _advance(rho, q, v, w)
    return context, rho


def backward(
    query: Array, value: Array, decay: Array, rho: Array, grad_context: Array, grad_rho: Array
) -> tuple[Array, Array, Array, Array]:
    """The gradients of query, value, decay and rho."""
    xp, chunks, states = namespace(query), _chunks(query.shape[2]), [rho]
    for chunk in chunks[:-1]:
        weights = _Weights.of(decay, CHUNK, _power)
        states.append(_advance(states[-1], query[chunk], value[chunk], weights))
    d_query, d_value, d_decay = xp.empty_like(query), xp.empty_like(value), xp.zeros_like(decay)
    for chunk in reversed(chunks):
        q, v, g, rho = query[chunk], value[chunk], grad_context[chunk], states.pop()
        w, derivatives = (
            _Weights.of(decay, q.shape[2], function) for function in (_power, _derivative)
        )
        dots, agreement, sent = q @ _transposed(q), g @ _transposed(v), q @ grad_rho
        mixing = w.between * agreement
        d_query[chunk] = (
            (mixing + _transposed(mixing)) @ q
            + (w.from_start * g) @ _transposed(rho)
            + (w.to_end * v) @ _transposed(grad_rho)
        )
        by_head = _transposed(w.between * dots) @ g + w.to_end * sent
        d_value[chunk] = by_head.sum(1, keepdims=True) if v.shape[1] == 1 else by_head
        factors = (q @ rho) * g, dots * agreement, sent * v, grad_rho * rho
        for derivative, factor in zip(derivatives, factors, strict=True):
            d_decay += (derivative * factor).sum((0, 2, 3))
        grad_rho = w.chunk_decay * grad_rho + _transposed(q) @ (w.from_start * g)
    return d_query, d_value, d_decay, grad_rho
