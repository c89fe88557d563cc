"""How a call sees the arrays of one library.

A library reads an array's address, and its facts: everything else about it, in the library's own
terms. Facts are cheap to get and to hash, so plans are cached by them, and only a new plan has them
described as a Layout.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dragonrt.runtime.cupy_device import current_gpu, gpu
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import dtype_from_torch
from dragonrt.runtime.layout import ALIGNMENT, Array, Layout, dense_strides
from dragonrt.runtime.private import CUPY_IS_DENSE

# The library, the card's index, shape, strides (True if dense), type and misalignment.
Facts: TypeAlias = Sequence[Any]
FACTS = 6

_new = tuple.__new__


class NotAnArrayError(Exception):
    """A library's refusal, perhaps with a reason. The caller knows the argument's name."""


class Library:
    """NumPy, and the base of the other libraries."""

    def read(self, x: Array, facts: list[Any]) -> int:
        """Appends the facts, since a flat list is quicker to build and to hash than tuples."""
        address = x.ctypes.data
        facts += self, None, x.shape, x.strides, x.dtype, address % ALIGNMENT
        return address  # type: ignore[no-any-return]

    def device(self, index: Any) -> Device | None:
        """Where a call on such an array runs; None for the host."""
        return None

    def describe(self, name: str, facts: Facts) -> tuple[Device | None, Layout]:
        _, index, shape, strides, dtype, misalignment = facts
        device = self.device(index)
        if strides is True:
            strides = dense_strides(shape, dtype.itemsize)
        return device, _new(Layout, (name, 0, shape, strides, dtype, misalignment, device is None))

    def numpy_view(self, x: Array) -> np.ndarray[Any, Any]:
        """Of an array that is on the host."""
        return x  # type: ignore[no-any-return]


class Cupy(Library):
    def read(self, x: Array, facts: list[Any]) -> int:
        memory = x.data
        address = memory.ptr
        # An empty array has no memory, and so no card of its own.
        index = memory.device_id if address else current_gpu().index
        strides = getattr(x, CUPY_IS_DENSE) or x.strides
        facts += self, index, x.shape, strides, x.dtype, address % ALIGNMENT
        return address  # type: ignore[no-any-return]

    def device(self, index: int) -> Device | None:
        return gpu(index)


class Torch(Library):
    """Tensors are read directly, which takes a tenth of the time of DLPack."""

    def read(self, x: Array, facts: list[Any]) -> int:
        if x.is_neg():
            raise NotAnArrayError("its memory holds the negated values. Call resolve_neg() on it")
        address, steps = x.data_ptr(), x.is_contiguous() or x.stride()
        facts += self, x.get_device(), x.shape, steps, x.dtype, address % ALIGNMENT
        return address  # type: ignore[no-any-return]

    def describe(self, name: str, facts: Facts) -> tuple[Device | None, Layout]:
        _, index, shape, steps, dtype, misalignment = facts
        strides = steps is True or tuple([step * dtype.itemsize for step in steps])
        own = self, index, tuple(shape), strides, dtype_from_torch(dtype), misalignment
        return super().describe(name, own)
