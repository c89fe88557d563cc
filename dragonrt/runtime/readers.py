"""How a call sees its arguments: one reader for each array library.

A reader gives an array's address, and its facts: everything else about it, in the library's own
terms. Facts are cheap to get and to hash, so plans are cached by them, and only a new plan has them
described as a Layout.
"""

import numbers
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dragonrt.runtime.cupy_device import current_gpu, gpu
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import dtype_from_torch
from dragonrt.runtime.install import require_cupy
from dragonrt.runtime.layout import ALIGNMENT, Array, Layout, Shape, dense

# The library, the card's index, the shape, the strides, the type and the misalignment.
Facts: TypeAlias = tuple[Any, ...]
Reader: TypeAlias = Callable[[Any], tuple[Any, Facts | None]]  # a number has no facts

_DLPACK_CUDA = 2, 13  # device memory and managed memory
_new = tuple.__new__


class NotAnArrayError(Exception):
    """A reader's refusal. Its caller knows the argument's name, and raises `refusal`."""


class Library:
    """NumPy, and the base of the other libraries."""

    foreign = False  # whether its arrays are another library's than the call's results

    def read(self, x: Array) -> tuple[int, Facts]:
        address = x.ctypes.data
        return address, (self, None, x.shape, x.strides, x.dtype, address % ALIGNMENT)

    def device(self, index: Any) -> Device | None:
        """Where a call on such an array runs; None for the host."""
        return None

    def describe(self, name: str, facts: Facts) -> tuple[Device | None, Layout]:
        _, index, shape, strides, dtype, misalignment = facts
        device = self.device(index)
        return device, _new(Layout, (name, 0, shape, strides, dtype, misalignment, device is None))

    def numpy_view(self, x: Array) -> np.ndarray[Any, Any]:
        """Of an array that is on the host."""
        return x  # type: ignore[no-any-return]


class _Cupy(Library):
    def read(self, x: Array) -> tuple[int, Facts]:
        memory = x.data
        address = memory.ptr
        # An empty array has no memory, and so no card of its own.
        index = memory.device_id if address else current_gpu().index
        return address, (self, index, x.shape, x.strides, x.dtype, address % ALIGNMENT)

    def device(self, index: int) -> Device | None:
        return gpu(index)


class Torch(Library):
    """Tensors are read directly, which takes a tenth of the time of DLPack."""

    def read(self, x: Array) -> tuple[int, Facts]:
        address = x.data_ptr()
        return address, (self, x.get_device(), x.shape, x.stride(), x.dtype, address % ALIGNMENT)

    def describe(self, name: str, facts: Facts) -> tuple[Device | None, Layout]:
        _, index, shape, steps, dtype, misalignment = facts
        strides = tuple([step * dtype.itemsize for step in steps])
        own = self, index, tuple(shape), strides, dtype_from_torch(dtype), misalignment
        return super().describe(name, own)


class _CudaTensors(Torch):
    """Tensors as arguments of the array functions, whose results are CuPy's."""

    foreign = True

    def read(self, x: Array) -> tuple[int, Facts]:
        if not x.is_cuda:
            raise NotAnArrayError
        address = x.data_ptr()
        return address, (self, x.get_device(), x.shape, x.stride(), x.dtype, address % ALIGNMENT)

    def device(self, index: int) -> Device | None:
        return gpu(index)


class _DLPack(_Cupy):
    """Preferred to the CUDA array interface, which has no name for bfloat16."""

    foreign = True

    def read(self, x: Array) -> tuple[int, Facts]:
        kind, index = x.__dlpack_device__()
        if kind not in _DLPACK_CUDA:
            raise NotAnArrayError
        cupy = require_cupy()
        with cupy.cuda.Device(index):
            # PyTorch exports no tensor that wants a gradient; -1, which JAX refuses, adds no wait.
            exported = x.detach().__dlpack__(stream=-1) if hasattr(x, "detach") else x
            return super().read(cupy.from_dlpack(exported))


class _ArrayInterface(_Cupy):
    foreign = True

    def read(self, x: Array) -> tuple[int, Facts]:
        interface = getattr(x, "__cuda_array_interface__", None)
        if interface is None:
            raise NotAnArrayError
        runtime, (address, _) = require_cupy().cuda.runtime, interface["data"]
        if interface.get("stream") is not None:
            runtime.streamSynchronize(interface["stream"])
        index = runtime.pointerGetAttributes(address).device if address else current_gpu().index
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        strides = tuple(interface.get("strides") or dense("", shape, dtype).strides)
        return address, (self, index, shape, strides, dtype, address % ALIGNMENT)


_NUMPY, _CUPY, _CUDA_TENSORS = Library(), _Cupy(), _CudaTensors()
_DLPACK, _ARRAY_INTERFACE = _DLPack(), _ArrayInterface()


def read_number(x: Any) -> tuple[Any, None]:
    return x, None


def _refuse(_: object) -> tuple[int, Facts]:
    raise NotAnArrayError


class Readers(dict[type, Reader]):
    """By the argument's class. It learns each class when it first meets it."""

    def __missing__(self, kind: type) -> Reader:
        reader = self[kind] = self.choose(kind)
        return reader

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
    _, facts = READERS[type(array)](array)
    assert facts is not None
    return tuple(facts[2])


def refusal(name: str, x: object) -> TypeError:
    kind = f"{type(x).__module__}.{type(x).__qualname__}".removeprefix("builtins.")
    return TypeError(f"{name}: expected a NumPy array or a CUDA array, got {kind}")
