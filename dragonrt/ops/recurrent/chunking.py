"""How a sequence is cut into chunks, and the powers of the decay along one."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dragonrt.runtime.layout import Layout
from dragonrt.runtime.script import Moves

LONGEST_CHUNK = 512


class Ramp(NamedTuple):
    """Row r has the weight decay ** (first + step r)."""

    first: int = 0
    step: int = 0


UNWEIGHED, FROM_START = Ramp(), Ramp(0, 1)


def to_end(tokens: int) -> Ramp:
    return Ramp(tokens, -1)


def chunk_length(tokens: int, channels: int, columns: int) -> int:
    """As long as keeps the chunk's square matrices small beside the call's own arrays."""
    affordable = math.isqrt(tokens * (channels + columns) // 6)
    return min(LONGEST_CHUNK, max(64, 1 << affordable.bit_length() >> 1))


def chunks(tokens: int, length: int) -> Iterator[tuple[int, int]]:
    """Each one's first token and size; one of no tokens passes the state through."""
    return ((start, min(length, tokens - start)) for start in range(0, max(tokens, 1), length))


def first_tokens(array: Layout, tokens: int, heads: int | None = None) -> Layout:
    return array.shaped(array.shape[0], heads or array.shape[1], tokens, array.shape[3])


def token_shifts(start: int, *arrays: Layout) -> Moves:
    return {x.name: (x.name, start * x.strides[2]) for x in arrays if start}
