"""Checks that the GDN operations share."""

from typing import Any

import numpy as np

from dragonrt.ops import checks
from dragonrt.ops.gdn.configs import ALGORITHMS, MAX_HEAD_SIZE
from dragonrt.runtime.arrays import Layout, Shape
from dragonrt.runtime.dtypes import INT64

HEAD_MAPS = ("grouped", "cyclic")
STATE_LAYOUTS = ("kv", "vk")
GATES = ("sigmoid", "silu")
_CHOICES = ("auto", *ALGORITHMS)
_MAX_TOKENS = 2**31 - 256  # kernels count a sequence's tokens in 32 bits


def options(head_map: str, precision: str, algorithm: str) -> None:
    checks.one_of("head_map", head_map, HEAD_MAPS)
    checks.one_of("precision", precision, checks.PRECISIONS)
    checks.one_of("algorithm", algorithm, _CHOICES)


def epsilon(eps: float) -> float:
    if (eps := checks.finite_number("eps", eps)) < 0:
        raise ValueError(f"eps: expected a number of at least 0, got {eps}")
    return eps


def sequences(q: Layout, k: Layout, v: Layout, g: Layout, beta: Layout) -> None:
    checks.floating("q", q)
    batch, tokens, key_heads, key_size = checks.rank("q", q, "B,T,Hk,K")
    heads, value_size = checks.rank("v", v, "B,T,Hv,V")[2:]
    checks.dtype("k", k, q.dtype)
    checks.dtype("v", v, q.dtype)
    checks.shape("k", k, "B,T,Hk,K", q.shape)
    checks.shape("v", v, "B,T,Hv,V", (batch, tokens, heads, value_size))
    token_count("q", tokens)
    head_size("q", key_size)
    head_size("v", value_size)
    head_counts("v", key_heads, heads)
    gates(g, beta, "B,T,Hv", v.shape[:3])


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
    for name, layout in (("g", g), ("beta", beta)):
        checks.floating(name, layout)
        checks.shape(name, layout, axes, shape)


def host_offsets(cu_seqlens: Any, tokens: int) -> np.ndarray[Any, Any]:
    """The offsets as int64, if they are valid."""
    try:
        offsets = np.asarray(cu_seqlens)
    except ValueError:
        raise ValueError(f"cu_seqlens: expected shape [N+1], got {cu_seqlens}") from None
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
