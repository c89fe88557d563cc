"""How a call sees its arguments: one reader for each array library.

A reader gives an array's address, and its facts: everything else about it, in the library's own
terms. Facts are cheap to get and to hash, so plans are cached by them, and only a new plan has them
described as a Layout.
"""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dragonrt.runtime.cupy_device import current_gpu, gpu
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import dtype_from_torch
from dragonrt.runtime.install import require_cupy
from dragonrt.runtime.layout import ALIGNMENT, Array, Layout, Shape, dense_strides
from dragonrt.runtime.private import CUPY_IS_DENSE

# The library, the card's index, shape, strides (True if dense), type and misalignment.
Facts: TypeAlias = Sequence[Any]
FACTS = 6
# Gives the address and appends the facts. A flat list is quicker to build and to hash than tuples.
Reader: TypeAlias = Callable[[Any, list[Any]], Any]

_DLPACK_CUDA = 2, 13  # device memory and managed memory


class NotAnArrayError(Exception):
    """A library's refusal. The caller knows the argument's name, and raises `refusal`."""


class Library:
    """NumPy, and the base of the other libraries."""

    foreign = False  # whether its arrays are another library's than the call's results

    def read(self, x: Array, facts: list[Any]) -> int:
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
        fields = name, 0, shape, strides, dtype, misalignment, device is None
        return device, tuple.__new__(Layout, fields)

    def numpy_view(self, x: Array) -> np.ndarray[Any, Any]:
        """Of an array that is on the host."""
        return x  # type: ignore[no-any-return]


class _Cupy(Library):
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
        address, steps = x.data_ptr(), x.is_contiguous() or x.stride()
        facts += self, x.get_device(), x.shape, steps, x.dtype, address % ALIGNMENT
        return address  # type: ignore[no-any-return]

    def describe(self, name: str, facts: Facts) -> tuple[Device | None, Layout]:
        _, index, shape, steps, dtype, misalignment = facts
        strides = steps is True or tuple([step * dtype.itemsize for step in steps])
        own = self, index, tuple(shape), strides, dtype_from_torch(dtype), misalignment
        return super().describe(name, own)


class _CudaTensors(Torch):
    """Tensors as arguments of the array functions, whose results are CuPy's."""

    foreign = True

    def device(self, index: int) -> Device | None:
        if index < 0:
            raise NotAnArrayError
        return gpu(index)


class _DLPack(_Cupy):
    """Preferred to the CUDA array interface, which has no name for bfloat16."""

    foreign = True

    def read(self, x: Array, facts: list[Any]) -> int:
        kind, index = x.__dlpack_device__()
        if kind not in _DLPACK_CUDA:
            raise NotAnArrayError
        cupy = require_cupy()
        with cupy.cuda.Device(index):
            # PyTorch exports no tensor that wants a gradient; -1, which JAX refuses, adds no wait.
            exported = x.detach().__dlpack__(stream=-1) if hasattr(x, "detach") else x
            return super().read(cupy.from_dlpack(exported), facts)


class _ArrayInterface(_Cupy):
    foreign = True

    def read(self, x: Array, facts: list[Any]) -> int:
        interface = getattr(x, "__cuda_array_interface__", None)
        if interface is None:
            raise NotAnArrayError
        runtime, (address, _) = require_cupy().cuda.runtime, interface["data"]
        if interface.get("stream") is not None:
            runtime.streamSynchronize(interface["stream"])
        index = runtime.pointerGetAttributes(address).device if address else current_gpu().index
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        strides = True if interface.get("strides") is None else tuple(interface["strides"])
        facts += self, index, shape, strides, dtype, address % ALIGNMENT
        return address  # type: ignore[no-any-return]


_NUMPY, _CUPY, _CUDA_TENSORS = Library(), _Cupy(), _CudaTensors()
_DLPACK, _ARRAY_INTERFACE = _DLPack(), _ArrayInterface()


def read_number(x: Any, facts: list[Any]) -> Any:
    """A number stands in an address's place, and belongs to no library."""
    facts += (None,) * FACTS
    return x


def _refuse(x: object, facts: list[Any]) -> int:
    raise NotAnArrayError


class Readers:
    """The reader of each class of argument. It learns a class when it first meets it."""

    def __init__(self) -> None:
        self.known: dict[type, Reader] = {}

    def learn(self, kind: type) -> Reader:
        if kind not in self.known:
            self.known[kind] = self.choose(kind)
        return self.known[kind]

    def read(self, x: object) -> tuple[Any, Facts]:
        facts: list[Any] = []
        return self.learn(type(x))(x, facts), facts

    def choose(self, kind: type) -> Reader:
        # A library that has not been imported has no arrays.
        cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
        if issubclass(kind, numbers.Real):
            return read_number
        if issubclass(kind, np.ndarray):
            # These two give the operators of the NumPy implementations another meaning.
            return _refuse if issubclass(kind, np.matrix | np.ma.MaskedArray) else _NUMPY.read
        if cupy and issubclass(kind, cupy.ndarray):
            return _CUPY.read
        if torch and kind in (torch.Tensor, torch.nn.Parameter):  # a subclass may have no memory
            return _CUDA_TENSORS.read
        return _DLPACK.read if hasattr(kind, "__dlpack_device__") else _ARRAY_INTERFACE.read


READERS = Readers()


def shape_of(array: Array) -> Shape:
    """Of an array that a call has accepted. Not every library's has the attribute."""
    return tuple(READERS.read(array)[1][2])


def refusal(name: str, x: object) -> TypeError:
    kind = f"{type(x).__module__}.{type(x).__qualname__}".removeprefix("builtins.")
    return TypeError(f"{name}: expected a NumPy array or a CUDA array, got {kind}")
