"""Checks for every operation. A message names the argument, what was expected and what came."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from dragonrt.runtime.dtypes import FLOAT32, FLOAT64, GPU_FLOATS, HOST_FLOATS, DType
from dragonrt.runtime.layout import Layout, Shape

Place = TypeVar("Place")

PRECISIONS = ("highest", "fast")
LARGEST_FLOAT32 = 3.4028234e38
_FLOATS = frozenset(GPU_FLOATS)


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name}: expected {_alternatives(list(map(repr, choices)))}, got {value!r}"
        )


def finite_number(name: str, value: object) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    try:
        if abs(number := float(value)) <= LARGEST_FLOAT32:
            return number
    except OverflowError:  # an integer that no float holds
        pass
    raise ValueError(f"{name}: expected a finite number within float32's range, got {value}")


def index(name: str, value: Any) -> int:
    """Before it becomes an option, where 2.0 would find the plan of 2."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}") from None


def integer(name: str, value: Any, lowest: int, highest: int) -> int:
    number = value if type(value) is int else index(name, value)
    if not lowest <= number <= highest:
        raise ValueError(f"{name}: expected an integer from {lowest} to {highest}, got {number}")
    return number


def dtype_argument(name: str, value: Any, *allowed: DType) -> DType:
    """A type given by name or as a dtype."""
    with suppress(TypeError):
        if value is not None and np.dtype(value) in allowed:
            return allowed[allowed.index(np.dtype(value))]
    raise TypeError(f"{name}: expected {_alternatives(list(map(str, allowed)))}, got {value!r}")


def common_device(devices: Mapping[str, Place | None]) -> Place | None:
    """Where all of the named arrays are; None for the host."""
    first, anchor = next(iter(devices.items()))
    for name, device in devices.items():
        if device is not anchor:
            raise (TypeError if device is None or anchor is None else ValueError)(
                f"{name}: expected an array on {anchor or 'the host'}, as {first} is, "
                f"got one on {device or 'the host'}"
            )
    return anchor


def rank(x: Layout, axes: str) -> Shape:
    """`axes` is written as "B,T,H"."""
    if len(x.shape) != axes.count(",") + 1:
        raise ValueError(f"{x.name}: expected shape [{axes}], got {list(x.shape)}")
    return x.shape


def shape(x: Layout, axes: str, expected: Shape) -> None:
    if x.shape != expected:
        raise ValueError(
            f"{x.name}: expected shape [{axes}] = {list(expected)}, got {list(x.shape)}"
        )


def dtype(x: Layout, *allowed: DType) -> None:
    if x.dtype not in allowed:
        raise TypeError(
            f"{x.name}: expected {_alternatives(list(map(str, allowed)))}, got {x.dtype}"
        )


def aligned(x: Layout) -> None:
    """A misaligned access would end the whole CUDA context."""
    if not x.aligned_to(x.dtype.itemsize):
        raise ValueError(
            f"{x.name}: expected an address and strides that are multiples of "
            f"{x.dtype.itemsize} bytes, got strides {x.strides}"
        )


def floating(x: Layout) -> None:
    if x.dtype not in _FLOATS:
        dtype(x, *(HOST_FLOATS if x.on_host else GPU_FLOATS))


def state_dtype(x: Layout) -> None:
    dtype(x, *((FLOAT32, FLOAT64) if x.on_host else (FLOAT32,)))


def writeable(name: str, allowed: bool) -> None:
    if not allowed:
        raise ValueError(f"{name}: expected an array to write to, got a read-only one")


def _alternatives(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"
