"""Whether an array that a call writes shares memory with another of its arguments."""

import functools
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from dragonrt.runtime.layout import Layout

_MOST_WORK = 100_000  # candidates that NumPy may try; views made by slicing need a handful
_BASE = 1 << 62  # an address around which any array fits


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
    if _share(_at(_BASE + distance, written), _at(_BASE, other)):
        raise ValueError(f"{written.name}: expected memory of its own, got that of {other.name}")


def check_elements_apart(written: Layout) -> None:
    """No two of its own elements may share memory, as they do in a broadcast or sliding view."""
    axes = sorted((abs(step), n) for step, n in zip(written.strides, written.shape, strict=True))
    reach, nested = written.dtype.itemsize, True
    for step, n in axes:
        nested &= n == 1 or step >= reach
        reach += (n - 1) * step
    if nested or written.size == 0:
        return
    # Two elements first differ along some axis, and can be moved until the lower has index 0 there.
    x = _at(_BASE, written)
    while x.ndim:
        if _share(x[:1], x[1:]):
            kind = "a broadcast view" if 0 in written.steps else "one whose elements overlap"
            raise ValueError(f"{written.name}: expected an array to write to, got {kind}")
        x = x[0, ...]


def check_replaces(written: Layout, source: Layout) -> None:
    """For a result that starts where the input does that it may replace."""
    if written.size and source.size and written.steps != source.steps:
        raise ValueError(
            f"{written.name}: expected memory of its own, got that of {source.name}, "
            "with other strides"
        )


def _share(x: np.ndarray[Any, Any], y: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(x, y, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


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
