"""The stored forms, and how the operations take them in."""

from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from dragonrt.ops.lowbit.configs import SCALE
from dragonrt.runtime import checks
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array, Layout, Scalar, Shape
from dragonrt.runtime.params import Packed

Scale: TypeAlias = Layout | Scalar


class Quantized(NamedTuple):
    """int8 `codes` [...], of any shape, that stand for codes * scale.

    `scale` is a number, or a float32 array on the device of the codes: of one element, or for an
    activation [B,H,T,E] of shape [B,1,T,1], with a scale for each token.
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


def check_scale(scale: Scale | None, activation: Layout | None = None) -> None:
    """Only the codes of an `activation` may have a scale for each token."""
    if not isinstance(scale, Layout):
        return
    checks.state_dtype(scale)
    expected, shape = "one element", None
    if activation and len(activation.shape) == 4:
        shape = token_scale_shape(activation)
        expected += f" or shape [B,1,T,1] = {list(shape)}"
    if scale.size != 1 and scale.shape != shape:
        raise ValueError(f"{scale.name}: expected {expected}, got shape {list(scale.shape)}")


def token_scale_shape(activation: Layout) -> Shape:
    batch, _, tokens, _ = checks.rank(activation, "B,H,T,E")
    return batch, 1, tokens, 1


def is_per_token(scale: Scale) -> TypeGuard[Layout]:
    """Of a scale that has been checked."""
    return isinstance(scale, Layout) and scale.size != 1


def scale_param(scale: Scale | float) -> Packed:
    if isinstance(scale, Layout):
        return SCALE(pointer=scale, value=None)
    return SCALE(pointer=None, value=scale)


def host_scale(scale: Any) -> Any:
    """A float32 number, or a float32 array if there is a scale for each token."""
    if isinstance(scale, np.ndarray) and scale.size != 1:
        return scale.astype(FLOAT32, copy=False)
    return np.float32(scale.astype(FLOAT32).item() if isinstance(scale, np.ndarray) else scale)
