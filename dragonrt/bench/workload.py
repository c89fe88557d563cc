"""What a suite hands over to be measured."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from dragonrt.bench.machine import Unit
from dragonrt.runtime.layout import Array

Progress: TypeAlias = Callable[[str, int, int], None]
Row: TypeAlias = dict[str, Any]
Results: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Variant:
    """One way to compute a case. `call(i)` is the i-th call of a sample and returns its results."""

    name: str
    call: Callable[[int], Results]
    error_limit: float | Mapping[str, float]  # for all results, or for each
    unit: Unit = Unit.FLOAT32
    obstacle: str | None = None  # why it cannot run here
    capturable: bool = True  # else it is launched directly; CuPy refuses cuBLAS during a capture
    is_loop: bool = False  # of thousands of launches, so that a few calls say enough


@dataclass(frozen=True)
class Workload:
    """A case with its arrays. The first variant is the baseline; the first result, the main one."""

    variants: Sequence[Variant]
    expected: Callable[[], Results]
    reset: Callable[[], None] = lambda: None
    input_sets: int = 1


@dataclass(frozen=True)
class Case:
    operation: str
    name: str
    shape: dict[str, int | str]
    tokens: int
    moved_bytes: int
    operations: int
    variant_names: Sequence[str]
    make: Callable[[], Workload]
    needed_bytes: int = 0  # for a case that is left out where it does not fit


@dataclass(frozen=True)
class Suite:
    measure: Callable[[Progress], list[Row]]
    needed_bytes: int
    settings: dict[str, Any] = field(default_factory=dict)
