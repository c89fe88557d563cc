"""Which library reads an argument, by the argument's class."""

import numbers
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from dragonrt.runtime.foreign import ArrayInterface, CudaTensors, DLPack
from dragonrt.runtime.layout import Array, Shape
from dragonrt.runtime.library import FACTS, Cupy, Facts, Library, NotAnArrayError

Reader: TypeAlias = Callable[[Any, list[Any]], Any]  # as `Library.read`

_NUMPY, _CUPY, _CUDA_TENSORS = Library(), Cupy(), CudaTensors()
_DLPACK, _ARRAY_INTERFACE = DLPack(), ArrayInterface()


def read_number(x: Any, facts: list[Any]) -> Any:
    """A number stands in an address's place, and belongs to no library."""
    facts += (None,) * FACTS
    return x


def _refuse(x: object, facts: list[Any]) -> int:
    raise NotAnArrayError


def is_plain_tensor(kind: type, torch: Any) -> bool:
    """A subclass with operators of its own, such as a sharded tensor, is not its memory."""
    return getattr(kind, "__torch_dispatch__", None) is torch.Tensor.__torch_dispatch__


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
        if torch and issubclass(kind, torch.Tensor):
            return _CUDA_TENSORS.read if is_plain_tensor(kind, torch) else _refuse
        return _DLPACK.read if hasattr(kind, "__dlpack_device__") else _ARRAY_INTERFACE.read


READERS = Readers()


def shape_of(array: Array, name: str = "array") -> Shape:
    """Not every library's array has the attribute."""
    with suppress(NotAnArrayError):
        if (shape := READERS.read(array)[1][2]) is not None:
            return tuple(shape)
    raise refusal(name, array)


def refusal(name: str, x: object, reason: str = "") -> TypeError:
    kind = f"{type(x).__module__}.{type(x).__qualname__}".removeprefix("builtins.")
    got = f"{kind}, but {reason}" if reason else kind
    return TypeError(f"{name}: expected a NumPy array or a CUDA array, got {got}")
