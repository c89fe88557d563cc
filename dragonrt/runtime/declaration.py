"""What an operation says about itself: pure functions of its arguments' layouts."""

import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from dragonrt.runtime import checks, overlap
from dragonrt.runtime.arch import Target
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import Array, Layout, Scalar, Shape, dense
from dragonrt.runtime.script import Script

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
Options = TypeVar("Options", bound=tuple[Any, ...])
NumberCheck: TypeAlias = Callable[[str, Any], float]  # takes the argument's name and its value


class Result(NamedTuple):
    axes: str  # such as "B,T,H", for errors
    shape: Shape
    dtype: DType


def like(x: Layout | None, axes: str = "...") -> Result | None:
    return x and Result(axes, x.shape, x.dtype)


class NoOptions(NamedTuple):
    pass


class Slot(NamedTuple):
    """A field of an operation's `Arguments`."""

    field: str
    name: str  # by which its caller knows it
    takes_array: bool
    takes_number: bool
    optional: bool


class Declaration(ABC, Generic[Arguments, Options]):
    """`Arguments` is a NamedTuple of all that may change between the calls of one plan.

    An array is a Layout there and a number a Scalar, with `| None` if it is optional. The results
    come last. `Options` is a NamedTuple of hashable values, each of which gets a plan of its own.
    """

    arguments: type[Arguments]
    options: type[Options]
    results: tuple[str, ...]  # the last fields of `arguments`, allocated unless they are given
    updates: ClassVar[tuple[str, ...]] = ()  # inputs that are modified in place
    in_place: ClassVar[Mapping[str, str]] = {}  # for a result, the input that it may replace
    uploads: ClassVar[tuple[str, ...]] = ()  # indices that may be on the host beside GPU arrays
    number_checks: ClassVar[Mapping[str, NumberCheck]] = {}  # `checks.finite_number` by default

    def __init__(self, **names: str) -> None:
        """`names` has, for errors, those fields that the caller knows by another name."""
        self.slots: list[Slot] = []
        for field, annotation in self.arguments.__annotations__.items():
            kinds = typing.get_args(annotation) or (annotation,)
            takes = Layout in kinds, Scalar in kinds, type(None) in kinds
            self.slots.append(Slot(field, names.get(field, field), *takes))
        self.written = [names.get(field, field) for field in self.results + self.updates]
        self.inputs = len(self.slots) - len(self.results)
        assert tuple(slot.field for slot in self.slots[self.inputs :]) == self.results

    @abstractmethod
    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        """The results, with None for one that is not wanted.

        It comes before `check`, and PyTorch calls it with symbolic sizes, so it checks only ranks.
        """

    @abstractmethod
    def check(self, x: Arguments, options: Options) -> None:
        """Raises for bad inputs and options. A result is None here, unless it was given."""

    @abstractmethod
    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        """A result that replaces its input has the same Layout as that input."""

    @abstractmethod
    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        """The results, from an `Arguments` of NumPy arrays and numbers."""

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        """Checks the values of one of `uploads` that is on the host, and gives them as int64."""
        raise NotImplementedError

    def validated(self, x: Arguments, options: Options, on_host: bool = False) -> list[Any]:
        """The fields of `x`, with a dense layout for each wanted result that it lacks."""
        shapes, fields = self.shapes(x, options), list(x)
        self.check(x, options)
        for index, result in enumerate(shapes, self.inputs):
            name, given = self.slots[index].name, x[index]
            if given is None:
                fields[index] = result and dense(name, result.shape, result.dtype, on_host)
            elif result is None:
                raise ValueError(f"{name}: expected None with return_state=False, got an array")
            else:
                checks.dtype(given, result.dtype)
                checks.shape(given, result.axes, result.shape)
                overlap.check_elements_apart(given)
        for updated in filter(None, [getattr(x, field) for field in self.updates]):
            overlap.check_elements_apart(updated)
        return fields

    def script(self, target: Target, options: Options, **given: Layout | Scalar | None) -> Script:
        """The launches of a call with these arguments, for the catalog. It needs no card."""
        fields: list[Any] = [given.get(slot.field) for slot in self.slots]
        x = self.arguments(*fields)
        script = Script(target)
        self.launches(script, self.arguments(*self.validated(x, options)), options)
        return script
