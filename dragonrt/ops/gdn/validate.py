"""Checks that the GDN operations share."""

from typing import Any

import numpy as np

from dragonrt.ops.gdn.choose import ALGORITHMS
from dragonrt.ops.gdn.problem import MAX_HEAD_SIZE
from dragonrt.runtime import checks
from dragonrt.runtime.dtypes import INDICES, INT64
from dragonrt.runtime.layout import Array, Layout, Shape

HEAD_MAPS = ("grouped", "cyclic")
STATE_LAYOUTS = ("kv", "vk")
GATES = ("sigmoid", "silu")
MAX_CHANNELS, MAX_TAPS = 2**30, 16
_CHOICES = ("auto", *ALGORITHMS)
_MAX_TOKENS = 2**31 - 256  # kernels count a sequence's tokens in 32 bits


def options(head_map: str, precision: str, algorithm: str, state_layout: str = "kv") -> None:
    checks.one_of("head_map", head_map, HEAD_MAPS)
    checks.one_of("precision", precision, checks.PRECISIONS)
    checks.one_of("algorithm", algorithm, _CHOICES)
    checks.one_of("state_layout", state_layout, STATE_LAYOUTS)


def epsilon(name: str, eps: float) -> float:
    if type(eps) is float and 0 <= eps <= checks.LARGEST_FLOAT32:
        return eps
    if (eps := checks.finite_number(name, eps)) < 0:
        raise ValueError(f"{name}: expected a number of at least 0, got {eps}")
    return eps


def rows(q: Layout, k: Layout, v: Layout, g: Layout, beta: Layout) -> None:
    checks.floating(q)
    batch, tokens, key_heads, key_size = checks.rank(q, "B,T,Hk,K")
    heads, value_size = checks.rank(v, "B,T,Hv,V")[2:]
    checks.dtype(k, q.dtype)
    checks.dtype(v, q.dtype)
    checks.shape(k, "B,T,Hk,K", q.shape)
    checks.shape(v, "B,T,Hv,V", (batch, tokens, heads, value_size))
    token_count("q", tokens)
    head_size("q", key_size)
    head_size("v", value_size)
    head_counts("v", key_heads, heads)
    decays(g, "B,T,Hv", (batch, tokens, heads), key_size)
    floats(beta, "B,T,Hv", batch, tokens, heads)


def decays(x: Layout, axes: str, shape: Shape, key_size: int) -> None:
    """An array with an entry for each head, or for each of its key channels."""
    checks.floating(x)
    if x.shape != shape and x.shape != (*shape, key_size):
        raise ValueError(
            f"{x.name}: expected shape [{axes}] = {list(shape)} or [{axes},K] = "
            f"{[*shape, key_size]}, got {list(x.shape)}"
        )


def dt_bias(bias: Layout, logits: Layout) -> None:
    """Beside logits [B,T,Hv] or [B,T,Hv,K] that are valid themselves."""
    checks.floating(bias)
    if bias.shape != logits.shape[2:]:
        axes, kind = ("Hv,K", "channel") if len(logits.shape) == 4 else ("Hv", "head")
        raise ValueError(
            f"{bias.name}: expected shape [{axes}] = {list(logits.shape[2:])}, since "
            f"{logits.name} has a gate for each {kind}, got {list(bias.shape)}"
        )


def serves(algorithm: str, g: Layout) -> None:
    if algorithm == "chunk_fma" and len(g.shape) == 4:
        raise ValueError(
            f"algorithm: 'chunk_fma' takes a decay for each head, but {g.name} has one for each "
            "channel. Every other algorithm serves that"
        )


def head_size(name: str, size: int) -> None:
    if not 1 <= size <= MAX_HEAD_SIZE:
        raise ValueError(f"{name}: expected a head size from 1 to {MAX_HEAD_SIZE}, got {size}")


def head_counts(name: str, key_heads: int, value_heads: int) -> None:
    if key_heads < 1 or value_heads < 1 or value_heads % key_heads:
        raise ValueError(
            f"{name}: expected value heads that are a positive multiple of the {key_heads} "
            f"key heads, got {value_heads}"
        )


def token_count(name: str, tokens: int) -> None:
    if tokens > _MAX_TOKENS:
        raise ValueError(f"{name}: expected at most {_MAX_TOKENS} tokens, got {tokens}")


def gates(g: Layout, beta: Layout, axes: str, shape: Shape) -> None:
    for x in (g, beta):
        checks.floating(x)
        checks.shape(x, axes, shape)


def state_shape(
    q: Layout, v: Layout, cu_seqlens: Layout | None, state_layout: str
) -> tuple[str, Shape]:
    """The axes and the shape of every state of a call."""
    key_size = checks.rank(q, "B,T,Hk,K")[3]
    heads, value_size = checks.rank(v, "B,T,Hv,V")[2:]
    count = sequence_count(v, cu_seqlens)
    if state_layout == "vk":
        return "N,Hv,V,K", (count, heads, value_size, key_size)
    return "N,Hv,K,V", (count, heads, key_size, value_size)


def states(
    q: Layout, v: Layout, cu_seqlens: Layout | None, state_layout: str, *given: Layout | None
) -> None:
    """The offsets, and the states of the sequences that they give."""
    if cu_seqlens is not None:
        offsets(cu_seqlens, q)
    for state in given:
        if state is not None:
            checks.state_dtype(state)
            checks.shape(state, *state_shape(q, v, cu_seqlens, state_layout))


def sequence_count(x: Layout, cu_seqlens: Layout | None) -> int:
    """Of an array [B,T,...]."""
    return x.shape[0] if cu_seqlens is None else checks.rank(cu_seqlens, "N+1")[0] - 1


def offsets(cu_seqlens: Layout, x: Layout) -> None:
    """Into an array [B,T,...]."""
    if not cu_seqlens.on_host:
        checks.dtype(cu_seqlens, *INDICES)
    if cu_seqlens.size == 0:
        raise ValueError(f"cu_seqlens: expected shape [N+1], got {list(cu_seqlens.shape)}")
    if x.shape[0] != 1:
        raise ValueError(f"{x.name}: expected B = 1 with cu_seqlens, got B = {x.shape[0]}")


def convolution(x: Layout, weight: Layout, bias: Layout | None) -> None:
    """For x [...,C]."""
    channels, taps = x.shape[-1], checks.rank(weight, "C,W")[1]
    if channels > MAX_CHANNELS:
        raise ValueError(f"x: expected at most {MAX_CHANNELS} channels, got {channels}")
    checks.floating(x)
    floats(weight, "C,W", channels, taps)
    floats(bias, "C", channels)
    if not 1 <= taps <= MAX_TAPS:
        raise ValueError(f"{weight.name}: expected from 1 to {MAX_TAPS} taps, got {taps}")


def floats(x: Layout | None, axes: str, *shape: int) -> None:
    """An array of any float type, if it is given."""
    if x is not None:
        checks.floating(x)
        checks.shape(x, axes, shape)


def index_array(name: str, x: Any) -> Array:
    """A list of integers as an array; anything else as it is."""
    if not isinstance(x, (list, tuple, range)):
        return x
    try:
        return np.asarray(x)
    except ValueError:
        raise ValueError(f"{name}: expected a list of integers, got {x}") from None


def host_offsets(offsets: np.ndarray[Any, Any], tokens: int) -> np.ndarray[Any, Any]:
    """The offsets as int64, if they are valid."""
    if offsets.ndim != 1 or len(offsets) == 0:
        raise ValueError(f"cu_seqlens: expected shape [N+1], got {list(offsets.shape)}")
    if offsets.dtype.kind not in "iu":
        raise TypeError(f"cu_seqlens: expected int32 or int64, got {offsets.dtype}")
    if offsets[0] != 0:
        raise ValueError(f"cu_seqlens: expected to start at 0, got {offsets[0]}")
    falls = np.flatnonzero(offsets[1:] < offsets[:-1])
    if len(falls):
        before, after = offsets[falls[0] : falls[0] + 2]
        raise ValueError(
            f"cu_seqlens: expected offsets that never fall, got {before}, then {after}"
        )
    if offsets[-1] > tokens:
        raise ValueError(f"cu_seqlens: expected to end by T = {tokens}, got {offsets[-1]}")
    return offsets.astype(INT64)
