"""A kernel's parameter types as the compiler reports them, and Python values packed to match."""

import functools
import math
import numbers
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from dragonrt.runtime.dtypes import BFLOAT16, DType

# In the order of kernels/signature.cuh.
_TYPES: list[DType | None] = [
    None,
    *map(np.dtype, ("bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2")),
    BFLOAT16,
    *map(np.dtype, ("f4", "f8")),
]
_ADDRESS = struct.Struct("=Q")


class GpuArray(NamedTuple):
    address: int
    dtype: DType


@dataclass(frozen=True)
class Parameter:
    size: int
    is_pointer: bool
    dtype: DType | None  # None for structures and untyped pointers
    to_const: bool = False

    def __str__(self) -> str:
        if self.is_pointer:
            return "a GPU array" + ("" if self.dtype is None else f" of {self.dtype}")
        return f"a structure of {self.size} bytes" if self.dtype is None else f"one {self.dtype}"

    def pack(self, value: object) -> bytes:
        """Raises TypeError or ValueError with what came instead."""
        if self.is_pointer:
            return self._pack_pointer(value)
        if self.dtype is not None:
            return _pack_number(value, self.dtype)
        if isinstance(value, np.ndarray | np.void):
            value = value.tobytes()
        if not isinstance(value, bytes):
            raise TypeError(_kind(value))
        if len(value) != self.size:
            raise ValueError(f"{len(value)} bytes")
        return value

    def _pack_pointer(self, value: object) -> bytes:
        if value is None:
            return _ADDRESS.pack(0)
        if not isinstance(value, GpuArray):
            raise TypeError(_kind(value))
        if self.dtype is not None:
            if value.dtype != self.dtype:
                raise TypeError(_kind(value))
            if value.address % self.dtype.itemsize:  # the fault would end the whole CUDA context
                raise ValueError(f"one at an address that is no multiple of {self.dtype.itemsize}")
        return _ADDRESS.pack(value.address)


def pack(kernel: str, parameters: Sequence[Parameter], arguments: Sequence[object]) -> bytes:
    """The arguments in the kernel's own types, end to end."""
    if len(arguments) != len(parameters):
        raise TypeError(f"{kernel}: expected {len(parameters)} arguments, got {len(arguments)}")
    packed = []
    try:
        for parameter, argument in zip(parameters, arguments, strict=True):
            packed.append(parameter.pack(argument))
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{kernel}, argument {len(packed)}: expected {parameter}, got {error}"
        ) from None
    return b"".join(packed)


def decode_codes(codes: list[int]) -> tuple[Parameter, ...] | None:
    """None where the name was no kernel."""
    if codes == [0]:
        return None
    fields = [(code // 1000, code // 100 % 10, _TYPES[code % 100]) for code in codes]
    return tuple(Parameter(size, kind > 0, dtype, kind == 2) for size, kind, dtype in fields)


def decode_mangled(probe: str) -> tuple[Parameter, ...] | None:
    return decode_codes([int(code) for code in re.findall(r"Li(\d+)E", probe)])


def _pack_number(value: object, dtype: DType) -> bytes:
    number = value.item() if isinstance(value, np.generic) else value
    if dtype.kind in "biu":
        if not isinstance(number, int):
            raise TypeError(_kind(value))
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= number <= high:
            raise ValueError(f"{number}, which is out of range")
    elif not isinstance(number, numbers.Real):
        raise TypeError(_kind(value))
    elif _largest(dtype) < abs(number) != math.inf:  # type: ignore[operator]
        raise ValueError(f"{number}, which is out of range")
    return np.array(number, dtype).tobytes()


@functools.cache
def _largest(dtype: DType) -> float:
    """The largest number that does not round to infinity."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(limits.max) * (1 + float(limits.eps) / 4)


def _kind(value: object) -> str:
    if isinstance(value, GpuArray):
        return f"a GPU array of {value.dtype}"
    return "a NumPy array" if isinstance(value, np.ndarray) else type(value).__name__
