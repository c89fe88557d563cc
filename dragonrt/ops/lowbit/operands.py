"""The stored forms, and how the operations take them in."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dragonrt.ops.lowbit.configs import SCALE
from dragonrt.runtime import checks
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array, Layout, Scalar
from dragonrt.runtime.params import Packed

Scale: TypeAlias = Layout | Scalar


class Quantized(NamedTuple):
    """int8 `codes` [...], of any shape, that stand for codes * scale.

    `scale` is a number, or a one-element float32 array on the device of the codes.
    """

    codes: Array
    scale: Any


class PackedState(NamedTuple):
    """A state of `shape` as int8 `codes` [N] and float32 `scales` [ceil(N/block)]."""

    codes: Array
    scales: Array
    shape: tuple[int, ...]
    block: int


def codes_and_scale(name: str, value: Any) -> tuple[Array, Any]:
    if not isinstance(value, tuple) or len(value) != 2:
        raise TypeError(f"{name}: expected Quantized(codes, scale), got {type(value).__name__}")
    return value


def scale_number(name: str, scale: Any) -> float:
    """A scale may be infinite or NaN, as `quantize` returns it for such an input."""
    try:
        number = float(scale)
    except OverflowError:
        raise ValueError(f"{name}: expected a float's range, got {scale}") from None
    if abs(number) <= checks.LARGEST_FLOAT32:
        return number
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def check_scale(scale: Scale | None) -> None:
    if isinstance(scale, Layout):
        checks.state_dtype(scale)
        if scale.size != 1:
            raise ValueError(f"{scale.name}: expected one element, got shape {list(scale.shape)}")


def scale_param(scale: Scale | float) -> Packed:
    if isinstance(scale, Layout):
        return SCALE(pointer=scale, value=None)
    return SCALE(pointer=None, value=scale)


def host_scale(scale: Any) -> np.float32:
    return np.float32(scale.astype(FLOAT32).item() if isinstance(scale, np.ndarray) else scale)
