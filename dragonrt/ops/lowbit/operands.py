"""The stored forms, and how the operations take them in."""

import numbers
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops import checks
from dragonrt.runtime.arrays import Array, Layout, Tensor, as_tensor
from dragonrt.runtime.dtypes import FLOAT32, INT8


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


@dataclass(frozen=True)
class Scale:
    """Either a number or an array.

    A Script fixes its numbers and this one may change with every call, so the operations that take
    a Scale pack their own structures.
    """

    value: float = 0.0
    tensor: Tensor | None = None

    @classmethod
    def of(cls, name: str, scale: Any, beside: str, layout: Layout) -> "Scale":
        if isinstance(scale, numbers.Real):
            try:
                with np.errstate(over="ignore"):
                    return cls(float(np.float32(float(scale))))
            except OverflowError:
                raise ValueError(f"{name}: expected a float's range, got {scale}") from None
        if not hasattr(scale, "shape"):
            raise TypeError(f"{name}: expected a number or an array, got {type(scale).__name__}")
        tensor = as_tensor(name, scale)
        checks.common_device({beside: layout, name: tensor.layout})
        checks.state_dtype(name, tensor.layout)
        if tensor.layout.size != 1:
            raise ValueError(f"{name}: expected one element, got shape {list(tensor.layout.shape)}")
        return cls(tensor=tensor)

    def pack(self) -> bytes:
        """As lowbit::Scale."""
        return struct.pack("=Qf4x", self.tensor.address if self.tensor else 0, self.value)

    def on_host(self) -> np.float32:
        return np.float32(self.tensor.array.astype(FLOAT32).item() if self.tensor else self.value)


ONE = Scale(1.0)


def take_quantized(name: str, value: Any) -> tuple[Tensor, Scale]:
    if not isinstance(value, tuple) or len(value) != 2:
        raise TypeError(f"{name}: expected Quantized(codes, scale), got {type(value).__name__}")
    codes = as_tensor(f"{name}.codes", value[0])
    checks.dtype(f"{name}.codes", codes.layout, INT8)
    return codes, Scale.of(f"{name}.scale", value[1], f"{name}.codes", codes.layout)
