"""How the operators see tensors: on a `Device` of their own, or as NumPy views."""

import functools
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from dragonrt.runtime import private, recording
from dragonrt.runtime.cupy_device import CupyDevice, gpu
from dragonrt.runtime.device import Device, Function
from dragonrt.runtime.dtypes import DType, dtype_from_torch
from dragonrt.runtime.layout import Array, Shape
from dragonrt.runtime.library import Torch
from dragonrt.runtime.params import TensorMapShape
from dragonrt.runtime.readers import Reader, Readers, is_plain_tensor, read_number
from dragonrt.runtime.render import Program
from dragonrt.runtime.streams import Stream


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


class TorchDevice(Device):
    """A card's kernels, on PyTorch's current stream and with memory from PyTorch's allocator."""

    def __init__(self, card: CupyDevice, place: torch.device) -> None:
        super().__init__(str(place), card.capability, card.sm_count)
        self.card, self.place = card, place

    @functools.cached_property
    def _stream(self) -> "functools.partial[int]":
        return functools.partial(private.torch_stream_getter(torch), self.place.index)

    @contextmanager
    def on(self, stream: Stream) -> Iterator[int]:
        """Another card may be current, or none, as in a thread that autograd has just started."""
        if recording.current():  # which keeps none of PyTorch's memory, and has another stream
            raise ValueError(
                "dragonrt.torch cannot be recorded by dragonrt.capture: use torch.cuda.graph"
            )
        with self.card.current():
            yield self._stream()

    def current_stream(self) -> int | None:
        return self._stream() if self.card.is_current() else None

    def empty(self, shape: Shape, dtype: DType) -> tuple[int, Array]:
        # PyTorch parses the size by name in half the time.
        x = torch.empty(size=shape, dtype=torch_dtype(dtype), device=self.place)
        return x.data_ptr(), x

    def upload(self, host: np.ndarray[Any, Any]) -> tuple[int, Array]:
        x = torch.from_numpy(host).pin_memory().to(self.place, non_blocking=True)
        return x.data_ptr(), x

    def is_capturing(self, stream: int) -> bool:
        return self.card.is_capturing(stream)

    def tensor_map(self, address: int, shape: TensorMapShape) -> "array[int]":
        return self.card.tensor_map(address, shape)

    def clusters_of_four(self) -> int:
        return self.card.clusters_of_four()

    def load(self, program: Program) -> dict[str, Function]:
        return self.card.functions(program)


@functools.cache
def _device_at(index: int) -> TorchDevice:
    return TorchDevice(gpu(index), torch.device("cuda", index))


class Tensors(Torch):
    """Tensors as arguments of the operators, whose results are tensors too."""

    def device(self, index: int) -> Device | None:
        return None if index < 0 else _device_at(index)

    def numpy_view(self, x: Array) -> np.ndarray[Any, Any]:
        return _numpy_view(x)


class TensorReaders(Readers):
    """An operator's arguments: plain tensors and numbers."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._tensors = tensors

    def choose(self, kind: type) -> Reader:
        return self._tensors.read if is_plain_tensor(kind, torch) else read_number


READERS = TensorReaders(Tensors())


def to_tensor(result: Array) -> torch.Tensor:
    """A result from the host in PyTorch's own memory, which it can resize and share."""
    if not isinstance(result, np.ndarray):
        return result
    x = torch.empty(result.shape, dtype=torch_dtype(result.dtype), device="cpu")
    _numpy_view(x)[...] = result
    return x


def _numpy_view(x: torch.Tensor) -> np.ndarray[Any, Any]:
    """`Tensor.numpy` knows no bfloat16, and pins the storage's size for good, which breaks FSDP."""
    dtype = dtype_from_torch(x.dtype)
    if x.numel() == 0:
        return np.empty(x.shape, dtype)
    interface = {
        "version": 3,
        "data": (x.data_ptr(), False),
        "shape": tuple(x.shape),
        "strides": tuple(x.itemsize * step for step in x.stride()),
        "typestr": f"|V{x.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x)).view(dtype)
