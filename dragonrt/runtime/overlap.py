"""Whether an array that a call writes shares memory with another of its arguments."""

import functools
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from dragonrt.runtime.layout import Layout

_MOST_WORK = 100_000  # candidates that NumPy may try; views made by slicing need a handful


# Another array, which can only overlap if the written one's address less its own is within bounds.
Neighbour: TypeAlias = tuple[str, int, int]


def neighbours(
    written: Iterable[Layout], arrays: Collection[Layout]
) -> list[tuple[Layout, list[Neighbour]]]:
    """Each written array with every other. A warm call then costs two comparisons a pair."""
    found, extents = [], {x.name: (x.on_host, *x.extent) for x in arrays if 0 not in x.shape}
    for x in written:
        if x.name in extents:
            place, low, high = extents.pop(x.name)
            others = [
                (name, a - high, b - low) for name, (at, a, b) in extents.items() if at == place
            ]
            found.append((x, others))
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
