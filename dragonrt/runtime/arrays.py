"""One description for every kind of array that a caller may pass."""

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dragonrt.runtime.dtypes import DType

if TYPE_CHECKING:
    from dragonrt.runtime.device import Device

Array: TypeAlias = Any  # NumPy, CuPy, or another library's CUDA array
Shape: TypeAlias = tuple[int, ...]

ALIGNMENT = 16  # the most that any kernel asks of an address
_MAX_TMA_STRIDE = 2**34  # the hardware takes 2**40; chunk_mma reaches 64 rows before an array


@dataclass(frozen=True, eq=False)
class Layout:
    """Everything about an array but its address, so that plans can be cached by it.

    Made by `layout_of` alone, which returns one object for equal layouts: a cache key of layouts
    then hashes by identity, which is most of what makes a warm call cheap.
    """

    device: "Device | None"  # None on the host
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    misalignment: int  # of the first element

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> list[int]:
        """The strides that lead to another element."""
        return [stride for stride, n in zip(self.strides, self.shape, strict=True) if n > 1]

    @property
    def tileable(self) -> bool:
        """Whether TMA can address it: dense rows that start at multiples of 16 bytes."""
        outer = self.view(self.shape[:-1], self.strides[:-1])
        dense = self.shape[-1] == 1 or self.strides[-1] == self.dtype.itemsize
        forwards = all(0 < step < _MAX_TMA_STRIDE for step in outer.steps)
        return self.size == 0 or (dense and forwards and outer.aligned_to(ALIGNMENT))

    @property
    def holds_quads(self) -> bool:
        """Whether its rows are dense, and made of aligned groups of four elements."""
        outer, itemsize = self.view(self.shape[:-1], self.strides[:-1]), self.dtype.itemsize
        dense = self.shape[-1] % 4 == 0 and self.strides[-1] == itemsize
        return dense and outer.aligned_to(min(4 * itemsize, ALIGNMENT))

    def aligned_to(self, boundary: int) -> bool:
        return self.size == 0 or all(x % boundary == 0 for x in (self.misalignment, *self.steps))

    def view(
        self, shape: Shape, strides: Shape, offset: int = 0, dtype: DType | None = None
    ) -> "Layout":
        """Other elements of the same memory, starting `offset` bytes on."""
        dtype = self.dtype if dtype is None else dtype
        return layout_of(
            self.device, shape, strides, dtype, (self.misalignment + offset) % ALIGNMENT
        )

    def permuted(self, *axes: int) -> "Layout":
        return self.view(tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes))

    def transposed(self) -> "Layout":
        """With the last two axes swapped."""
        rank = len(self.shape)
        return self.permuted(*range(rank - 2), rank - 1, rank - 2)

    def batched(self, axes: int = 1) -> "Layout":
        """With leading axes of size one."""
        return self.view((1,) * axes + self.shape, (0,) * axes + self.strides)


layout_of = functools.lru_cache(maxsize=4096)(Layout)


@functools.lru_cache(maxsize=1024)
def dense_layout(device: "Device | None", shape: Shape, dtype: DType) -> Layout:
    strides = tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return layout_of(device, shape, strides, dtype, 0)


class Tensor:
    """An address, a layout, and the array that keeps the memory alive."""

    __slots__ = ("address", "array", "layout")

    def __init__(self, address: int, layout: Layout, array: Array) -> None:
        self.address = address
        self.layout = layout
        self.array = array


def describe_numpy(array: Array, device: "Device | None" = None) -> Tensor:
    address = array.ctypes.data
    layout = layout_of(device, array.shape, array.strides, array.dtype, address % ALIGNMENT)
    return Tensor(address, layout, array)


# How to describe each array class. `as_tensor` adds classes as it meets them.
ADAPTERS: dict[type, Callable[[Array], Tensor]] = {np.ndarray: describe_numpy}


# For each graph being captured: its thread, and the arrays that it must keep alive.
RECORDINGS: list[tuple[int, list[Array]]] = []


def as_tensor(name: str, array: Array) -> Tensor:
    for thread, touched in RECORDINGS:
        if thread == threading.get_ident():
            touched.append(array)
    adapter = ADAPTERS.get(type(array))
    if adapter is not None:
        return adapter(array)
    # These two give the operators of the NumPy implementations another meaning.
    if isinstance(array, np.ndarray) and not isinstance(array, np.matrix | np.ma.MaskedArray):
        return describe_numpy(array)
    if not is_cuda_array(array):
        kind = f"{type(array).__module__}.{type(array).__qualname__}".removeprefix("builtins.")
        raise TypeError(f"{name}: expected a NumPy array or a CUDA array, got {kind}")
    from dragonrt.runtime import cupy_device  # imports CuPy, which host arrays never need

    return cupy_device.describe_any(array)


def is_cuda_array(array: object) -> bool:
    dlpack_cuda, dlpack_managed = 2, 13
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (dlpack_cuda, dlpack_managed)
    return hasattr(array, "__cuda_array_interface__")
