"""Whether an array that a call writes shares memory with another of its arguments."""

import functools
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from dragonrt.runtime.layout import Layout

_MOST_WORK = 100_000  # candidates that NumPy may try; views made by slicing need a handful


class Pair(NamedTuple):
    """The two can only overlap if the first's address less the second's is between the bounds."""

    written_name: str
    other_name: str
    low: int
    high: int
    written: Layout
    other: Layout


def pairs(written: Iterable[Layout], arrays: Collection[Layout]) -> list[Pair]:
    """Each written array with every other. A warm call then costs two comparisons a pair."""
    found, done = [], set()
    for first in written:
        done.add(first.name)
        low, high = first.extent
        for second in arrays if first.size else ():
            if second.name not in done and second.size and second.on_host == first.on_host:
                start, end = second.extent
                found.append(Pair(first.name, second.name, start - high, end - low, first, second))
    return found


@functools.lru_cache(maxsize=1024)
def check_apart(written: Layout, other: Layout, distance: int) -> None:
    """For a pair whose extents overlap. Views may still interleave without sharing a byte."""
    base = 1 << 62
    try:
        arrays = _at(base + distance, written), _at(base, other)
        shared = np.shares_memory(*arrays, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        shared = True
    if shared:
        raise ValueError(f"{written.name}: expected memory of its own, got that of {other.name}")


def check_replaces(written: Layout, source: Layout) -> None:
    """For a result that starts where the input does that it may replace."""
    if written.size and source.size and written.steps != source.steps:
        raise ValueError(
            f"{written.name}: expected memory of its own, got that of {source.name}, "
            "with other strides"
        )


def _at(address: int, x: Layout) -> np.ndarray[Any, Any]:
    """An array that is only ever asked where its elements are."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": x.shape,
        "strides": x.strides,
        "typestr": f"|V{x.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
