"""The libraries whose arrays a call borrows, though its stream and its results are CuPy's."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from dragonrt.runtime import checks, driver, private
from dragonrt.runtime.cupy_device import current_gpu, gpu
from dragonrt.runtime.device import Device
from dragonrt.runtime.install import require_cupy
from dragonrt.runtime.layout import ALIGNMENT, Array
from dragonrt.runtime.library import Cupy, Library, NotAnArrayError, Torch
from dragonrt.runtime.streams import LEGACY_STREAM, CurrentStream

_DLPACK_CUDA = 2, 13  # device memory and managed memory
_DLPACK_FLAGS, _DLPACK_READ_ONLY = 24, 1  # their offset in DLManagedTensorVersioned, and the bit
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(int):
    """An address that keeps its memory: the library can neither free nor reuse it meanwhile."""

    owner: object
    stream: int  # on which the library works on it

    def __new__(cls, address: int, owner: object, stream: int) -> "Export":
        export = super().__new__(cls, address)
        export.owner, export.stream = owner, stream
        return export


class Foreign(Library):
    # If all of its arrays are on one stream, and it reuses their memory in that stream's order,
    # ordering that stream is all that they need. Otherwise `read` gives an Export.
    stream_ordered = False

    def current_stream(self, card: int) -> CurrentStream:
        """Of a library that is `stream_ordered`."""
        raise NotImplementedError

    def claim(self, name: str, x: Array) -> None:
        """Before a kernel writes to x. Raises if the library forbids that."""
        raise NotImplementedError


class CudaTensors(Torch, Foreign):
    stream_ordered = True

    def device(self, index: int) -> Device | None:
        if index < 0:
            raise NotAnArrayError
        return gpu(index)

    @functools.cache  # noqa: B019
    def current_stream(self, card: int) -> CurrentStream:
        return functools.partial(private.torch_stream_getter(sys.modules["torch"]), card)

    def claim(self, name: str, x: Array) -> None:
        """Autograd must hear of it, or a backward pass would use the new values for the old."""
        sys.modules["torch"].autograd.graph.increment_version(x)


class DLPack(Cupy, Foreign):
    """Preferred to the CUDA array interface, which has no name for bfloat16.

    DLPack does not say on which stream a library works. The library makes the legacy stream wait
    for the array, and that then counts as its stream.
    """

    def read(self, x: Array, facts: list[Any]) -> int:
        kind, index = x.__dlpack_device__()
        if kind not in _DLPACK_CUDA:
            raise NotAnArrayError
        cupy = require_cupy()
        with gpu(index).current(), cupy.cuda.Stream.null:
            view = cupy.from_dlpack(x)
        return Export(super().read(view, facts), view, 0)

    def claim(self, name: str, x: Array) -> None:
        interface = getattr(x, "__cuda_array_interface__", None)
        checks.writeable(name, not interface["data"][1] if interface else _exports_writeable(x))


def _exports_writeable(x: Array) -> bool:
    """Before version 1 DLPack has no flag for it. JAX, whose arrays never change, exports those."""
    try:
        with gpu(x.__dlpack_device__()[1]).current(), require_cupy().cuda.Stream.null:
            capsule = x.__dlpack__(stream=LEGACY_STREAM, max_version=(1, 0))
        tensor = _capsule_pointer(capsule, b"dltensor_versioned")
    except (TypeError, ValueError):
        return False
    return not ctypes.c_uint64.from_address(tensor + _DLPACK_FLAGS).value & _DLPACK_READ_ONLY


class ArrayInterface(Cupy, Foreign):
    def read(self, x: Array, facts: list[Any]) -> int:
        interface = getattr(x, "__cuda_array_interface__", None)
        if interface is None:
            raise NotAnArrayError
        if interface.get("mask") is not None:
            raise NotAnArrayError("it has a mask")
        address, _ = interface["data"]
        index = driver.card_of(address) if address else current_gpu().index
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        strides = True if interface.get("strides") is None else tuple(interface["strides"])
        facts += self, index, shape, strides, dtype, address % ALIGNMENT
        stream = interface.get("stream")
        return Export(address, x, 0 if stream in (None, LEGACY_STREAM) else stream)

    def claim(self, name: str, x: Array) -> None:
        checks.writeable(name, not x.__cuda_array_interface__["data"][1])
