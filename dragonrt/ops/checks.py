"""Checks for every operation. A message names the argument, what was expected and what came."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dragonrt.runtime.arrays import Layout, Shape, Tensor
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import FLOAT32, FLOAT64, GPU_FLOATS, DType

PRECISIONS = ("highest", "fast")
_LARGEST_FLOAT32 = 3.4028234e38


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name}: expected {_alternatives(list(map(repr, choices)))}, got {value!r}"
        )


def finite_number(name: str, value: object) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    try:
        if abs(number := float(value)) <= _LARGEST_FLOAT32:
            return number
    except OverflowError:  # an integer that no float holds
        pass
    raise ValueError(f"{name}: expected a finite number within float32's range, got {value}")


def integer(name: str, value: Any, lowest: int, highest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{name}: expected an integer from {lowest} to {highest}, got {number}")
    return number


def dtype_argument(name: str, value: Any, *allowed: DType) -> DType:
    """A type given by name or as a dtype."""
    with suppress(TypeError):
        if value is not None and np.dtype(value) in allowed:
            return allowed[allowed.index(np.dtype(value))]
    raise TypeError(f"{name}: expected {_alternatives(list(map(str, allowed)))}, got {value!r}")


def common_device(layouts: Mapping[str, Layout | None]) -> Device | None:
    """Where all the arrays are; None for the host."""
    (first, anchor), *rest = [(name, x) for name, x in layouts.items() if x is not None]
    for name, layout in rest:
        if layout.device is not anchor.device:
            mixed = layout.device is None or anchor.device is None
            raise (TypeError if mixed else ValueError)(
                f"{name}: expected an array on {anchor.device or 'the host'}, as {first} is, "
                f"got one on {layout.device or 'the host'}"
            )
    return anchor.device


def rank(name: str, layout: Layout, axes: str) -> Shape:
    """`axes` is written as "B,T,H"."""
    if len(layout.shape) != len(axes.split(",")):
        raise ValueError(f"{name}: expected shape [{axes}], got {list(layout.shape)}")
    return layout.shape


def shape(name: str, layout: Layout, axes: str, expected: Shape) -> None:
    if layout.shape != expected:
        raise ValueError(
            f"{name}: expected shape [{axes}] = {list(expected)}, got {list(layout.shape)}"
        )


def dtype(name: str, layout: Layout, *allowed: DType) -> None:
    if layout.dtype not in allowed:
        raise TypeError(
            f"{name}: expected {_alternatives(list(map(str, allowed)))}, got {layout.dtype}"
        )
    if layout.device is not None and not layout.aligned_to(layout.dtype.itemsize):
        raise ValueError(
            f"{name}: expected an address and strides that are multiples of "
            f"{layout.dtype.itemsize} bytes, got strides {layout.strides}"
        )


def floating(name: str, layout: Layout) -> None:
    dtype(name, layout, *GPU_FLOATS, *([FLOAT64] if layout.device is None else []))


def state_dtype(name: str, layout: Layout) -> None:
    dtype(name, layout, FLOAT32, *([FLOAT64] if layout.device is None else []))


def not_broadcast(name: str, layout: Layout) -> None:
    if layout.size and 0 in layout.steps:
        raise ValueError(f"{name}: expected an array to write to, got a broadcast view")


def output(name: str, layout: Layout, element: DType, axes: str, expected: Shape) -> None:
    dtype(name, layout, element)
    shape(name, layout, axes, expected)
    not_broadcast(name, layout)


def writeable(name: str, tensor: Tensor | None) -> None:
    """For host arrays; GPU arrays have no such flag."""
    if tensor is not None and not tensor.array.flags.writeable:
        raise ValueError(f"{name}: expected an array to write to, got a read-only one")


def apart(tensors: Mapping[str, Tensor], written: Mapping[str, str | None]) -> None:
    """Catches an output that starts where another array does. Partial overlaps cost too much.

    `written` has each output's name, and the input that it may replace if their strides agree.
    """
    for name in written:
        if name in tensors:
            output = tensors[name]
            for other_name, other in tensors.items():
                if other.address == output.address and other_name != name:
                    _sharing(name, output.layout, other_name, other.layout, written[name])


def _sharing(name: str, output: Layout, other_name: str, other: Layout, source: str | None) -> None:
    replaces = other_name == source
    if replaces and (output is other or output.steps == other.steps):
        return
    if output.size and other.size:
        detail = ", with other strides" if replaces else ""
        raise ValueError(f"{name}: expected memory of its own, got that of {other_name}{detail}")


def _alternatives(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"
