"""The gated delta rule.

`token_loop` and `chunk_form` take q, k [B,T,H,K], v [B,T,H,V], g [B,T,H,1] or [B,T,H,K], beta
[B,T,H,1] and the state [B,H,K,V], and return the unscaled output [B,T,H,V] and the final state.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from dragonrt.reference.arrays import Array, namespace

Form: TypeAlias = Callable[[Array, Array, Array, Array, Array, Array], tuple[Array, Array]]

_RESET = -1000.0  # its exponential is zero even in float64


def token_loop(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """The definition."""
    xp = namespace(v)
    state, output, decay = state.copy(), xp.empty_like(v), xp.exp(g)
    for t in range(v.shape[1]):
        state *= decay[:, t, :, :, None]
        delta = beta[:, t, :, None] * (v[:, t, :, None] - k[:, t, :, None] @ state)
        state += k[:, t, :, :, None] * delta
        output[:, t] = (q[:, t, :, None] @ state)[:, :, 0]
    return output, state


def chunk_form(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """The same function as matrix products over a chunk of tokens at a time."""
    state, output = state.copy(), namespace(v).empty_like(v)
    for tokens in chunks(0, v.shape[1], g.shape[3]):
        qc, kc, vc, gc, bc = (x[:, tokens].swapaxes(1, 2) for x in (q, k, v, g, beta))
        decays = Decays(gc)
        inverse = invert_unit_lower(bc * decays.dots(kc, kc))
        delta = inverse @ (bc * (vc - (decays.from_start * kc) @ state))
        read = (decays.from_start * qc) @ state + decays.dots(qc, kc) @ delta
        output[:, tokens] = read.swapaxes(1, 2)
        state = decays.whole * state + (decays.to_end * kc).swapaxes(2, 3) @ delta
    return output, state


def chunks(start: int, end: int, gates: int) -> list[slice]:
    """With several gates to a head they are short, since each pair of tokens has as many decays."""
    size = 64 if gates == 1 else 16
    return [slice(t, min(t + size, end)) for t in range(start, end, size)]


class Decays:
    """Those of a chunk, from its g [B,H,T,G]. G is 1 or K."""

    def __init__(self, g: Array) -> None:
        xp = namespace(g)
        # Clamped and in float64, or the differences after a reset would lose their digits.
        c = xp.cumsum(xp.maximum(g.astype(np.float64), _RESET), axis=2)
        # The upper triangle would overflow, so it is cleared before the exponential too.
        lower = xp.tri(g.shape[2], dtype=bool)[:, :, None]
        differences = xp.where(lower, c[:, :, :, None] - c[:, :, None], 0).astype(g.dtype)
        self.between = xp.where(lower, xp.exp(differences), 0)  # [B,H,T,T,G], from column to row
        self.from_start, self.to_end = xp.exp(c).astype(g.dtype), self.between[:, :, -1]
        self.whole = self.from_start[:, :, -1, :, None]
        self.by_channel = g.shape[3] > 1

    def dots(self, readers: Array, keys: Array) -> Array:
        """Row t of `readers` times row s of `keys`, decayed from s to t."""
        if self.by_channel:
            return (self.between * keys[:, :, None] * readers[:, :, :, None]).sum(4)
        return self.between[..., 0] * (readers @ keys.swapaxes(2, 3))


def invert_unit_lower(a: Array) -> Array:
    """(I + A)^-1, with A the part of `a` below the diagonal; `a` is zero above it.

    Inverses of diagonal squares are merged into ones of twice the size. Unlike the terms of the
    power series, these stay as small as the result.
    """
    xp, size = namespace(a), a.shape[-1]
    index = xp.arange(size)
    inverse = xp.eye(size, dtype=a.dtype)
    for level in range((size - 1).bit_length()):
        coupling = xp.where((index[:, None] ^ index) >> level == 1, a, 0)
        inverse = inverse - inverse @ coupling @ inverse
    return inverse


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    initial_state: Array = None,
    cu_seqlens: Any = None,
    normalize_qk: bool = False,
    head_map: str = "grouped",
    state_layout: str = "kv",
    form: Form = chunk_form,
    dtype: Any = np.float64,
) -> tuple[Array, Array]:
    """`dragonrt.gated_delta_rule` computed in `dtype`, on valid arguments."""
    xp = namespace(v)
    q, k, v, g, beta = (with_channels(x).astype(dtype) for x in (q, k, v, g, beta))
    (key_heads, key_size), (heads, value_size) = k.shape[2:], v.shape[2:]
    if normalize_qk:
        q, k = q / row_norms(q), k / row_norms(k)
    q, k = (x[:, :, key_head_of(xp.arange(heads), key_heads, head_map)] for x in (q, k))

    if initial_state is None:
        sequences = len(v) if cu_seqlens is None else len(cu_seqlens) - 1
        state = xp.zeros((sequences, heads, key_size, value_size), dtype)
    else:
        state = in_layout(initial_state, state_layout).astype(dtype, order="C")
    if cu_seqlens is None:
        output, state = form(q, k, v, g, beta, state)
    else:
        output = xp.zeros_like(v)
        for n, (start, end) in enumerate(pairwise(map(int, cu_seqlens))):
            sequence = (x[:, start:end] for x in (q, k, v, g, beta))
            output[:, start:end], state[n : n + 1] = form(*sequence, state[n : n + 1])  # type: ignore[call-arg]
    output *= key_size**-0.5 if scale is None else scale
    return output, in_layout(state, state_layout)


def with_channels(x: Array) -> Array:
    """An array [B,T,H] gets an axis of one channel."""
    return x if x.ndim == 4 else x[..., None]


def row_norms(x: Array) -> Array:
    return namespace(x).sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def key_head_of(heads: Array, key_heads: int, head_map: str) -> Array:
    return heads % key_heads if head_map == "cyclic" else heads // (len(heads) // key_heads)


def gdn_recurrence(
    state: Array,
    h: Array,
    g: Array,
    beta: Array,
    z: Array,
    gamma: Array,
    *,
    eps: float = 1e-5,
    gate: str = "sigmoid",
    head_map: str = "cyclic",
    form: Form = chunk_form,
    dtype: Any = np.float64,
) -> tuple[Array, Array]:
    """`dragonrt.gdn_recurrence` computed in `dtype`. Returns y and the new state."""
    size, heads, _ = state.shape
    rows = h.reshape(1, len(h), h.shape[1] // size, size)
    key_heads = (rows.shape[2] - heads) // 2
    o, final = gated_delta_rule(
        rows[:, :, :key_heads],
        rows[:, :, key_heads : 2 * key_heads],
        rows[:, :, 2 * key_heads :],
        g[None],
        beta[None],
        initial_state=state.swapaxes(0, 1)[None],
        head_map=head_map,
        form=form,
        dtype=dtype,
    )
    return norm_and_gate(o[0], z, gamma, eps, gate), final[0].swapaxes(0, 1)


def norm_and_gate(o: Array, z: Array, gamma: Array, eps: float, gate: str) -> Array:
    z = z.astype(o.dtype)
    y = o / namespace(o).sqrt((o * o).mean(-1, keepdims=True) + eps)
    return y * gamma.astype(o.dtype) * (z if gate == "silu" else 1) * sigmoid(z)


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + namespace(x).exp(-x))


def in_layout(state: Array, state_layout: str) -> Array:
    return state.swapaxes(2, 3) if state_layout == "vk" else state
