"""`dragonrt bench recurrent` and `dragonrt bench rwkv8`: each forward and backward."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dragonrt.bench.machine import Gpu, Machine, Unit
from dragonrt.bench.measure import measure_cases
from dragonrt.bench.workload import Case, Results, Suite, Variant, Workload
from dragonrt.inputs.dragon import ATTENTION, RWKV8, Recurrence, Shape, sawtooth
from dragonrt.reference import recurrent as reference
from dragonrt.runtime import checks
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32
from dragonrt.runtime.layout import Array

ATTENTION_SHAPES = (
    Shape(1, 1, 128, 32768, 256),
    Shape(1, 1, 128, 65536, 256),
    Shape(8, 4, 512, 8192, 256, BFLOAT16),
)
RWKV8_SHAPES = {
    "compact": (Shape(1, 2, 16, 16, 32),),
    "full": (
        Shape(1, 4, 64, 32, 64),
        Shape(1, 4, 128, 64, 128),
        Shape(8, 4, 2048, 128, 128, BFLOAT16),
    ),
}

Arrays = dict[str, Array]


class _Way(NamedTuple):
    """A variant: dragonrt's function with `precision`, or else array code."""

    name: str
    precision: str | None = None
    in_arrays: Callable[[Arrays], Results] | None = None
    capturable: bool = True


def attention_inputs(machine: Machine, shape: Shape) -> Arrays:
    """The 16-bit case is a training step's, with no state in or out."""
    x = sawtooth(machine.xp, shape)
    names = x if shape.dtype == FLOAT32 else ("query", "value", "grad_context")
    return {name: x[name] for name in names}


def rwkv8_inputs(machine: Machine, shape: Shape) -> Arrays:
    return RWKV8.random(machine.xp, shape, machine.settings.seed, states=False)


def attention_suite(machine: Machine) -> Suite:
    cases = []
    for backward in (False, True):
        for shape in ATTENTION_SHAPES:
            closed = _Way("closed form", None, _in_float32(ATTENTION, backward), capturable=False)
            ways = [closed if backward else _Way("token loop", None, _attention_loop)]
            if not isinstance(machine, Gpu):
                ways += [] if backward else [closed]
            elif shape.dtype == FLOAT32:
                ways += [_Way("fused", "highest"), _Way("fused, fast", "fast")]
            else:
                ways += [_Way("fused", "highest")]
            cases.append(_case(machine, ATTENTION, shape, backward, ways))
    return Suite(partial(measure_cases, machine, cases), min(map(_needed_bytes, ATTENTION_SHAPES)))


def rwkv8_suite(machine: Machine, profile: str = "compact") -> Suite:
    checks.one_of("profile", profile, list(RWKV8_SHAPES))
    cases, shapes = [], RWKV8_SHAPES[profile]
    for backward in (False, True):
        ways = [_Way("direct", None, _in_float32(RWKV8, backward))]
        ways += [_Way("analytic", "highest")] if isinstance(machine, Gpu) else []
        cases += [_case(machine, RWKV8, shape, backward, ways) for shape in shapes]
    needed = max(map(_needed_bytes, shapes))
    return Suite(partial(measure_cases, machine, cases), needed, {"profile": profile})


def moved_bytes(recurrence: Recurrence, shape: Shape, backward: bool) -> int:
    size = {name: math.prod(shape.of(name)) for name in ("query", "value", "context", "rho")}
    passes = 2 if backward else 1
    activations = passes * (size["query"] + size["value"]) + size["context"]
    states = (0 if backward else 1) if recurrence is RWKV8 else 2 * (shape.dtype == FLOAT32)
    return shape.dtype.itemsize * activations + 4 * states * size["rho"]


def operations(shape: Shape, backward: bool, stateless: bool = False) -> int:
    """With a state, each read or write of it is one product: two forward, and five backward.

    Without, the least work is the half of q q^T below the diagonal; backward, also a whole W q.
    """
    if stateless:
        per_channel = shape.tokens * (3 if backward else 1)
    else:
        per_channel = 2 * shape.embedding * (5 if backward else 2)
    return math.prod(shape.of("query")) * per_channel


def _needed_bytes(shape: Shape) -> int:
    """Most of it is the float64 reference's."""
    return (
        32 * math.prod(shape.of("query"))
        + 56 * math.prod(shape.of("rho"))
        + 32 * math.prod(shape.of("context"))
    )


def _in_float32(recurrence: Recurrence, backward: bool) -> Callable[[Arrays], Results]:
    return partial(recurrence.in_arrays, backward=backward, dtype=np.float32)


def _attention_loop(x: Arrays) -> Results:
    results = reference.token_loop(*ATTENTION.completed(x, ATTENTION.inputs, np.float32))
    return dict(zip(("context", "rho"), results, strict=True))


def _case(
    machine: Machine, recurrence: Recurrence, shape: Shape, backward: bool, ways: list[_Way]
) -> Case:
    stateless = recurrence is ATTENTION and shape.dtype != FLOAT32
    moved = moved_bytes(recurrence, shape, backward)

    def make() -> Workload:
        count = machine.input_sets(moved)
        inputs = attention_inputs if recurrence is ATTENTION else rwkv8_inputs
        sets = [inputs(machine, shape) for _ in range(count)]
        options: dict[str, Any] = {"return_state": False} if stateless and not backward else {}

        def variant(way: _Way) -> Variant:
            def call(i: int) -> Results:
                if way.in_arrays:
                    return way.in_arrays(sets[i % count])
                return recurrence.call(
                    sets[i % count], backward, precision=way.precision, **options
                )

            # Array code is held to the looser limit: its float32 sums over L are long and plain.
            limits = recurrence.limits(shape.dtype, backward, way.precision or "fast")
            unit = machine.float_unit if way.precision else Unit.FLOAT32
            is_loop = way.capturable and not way.precision
            return Variant(way.name, call, limits, unit, None, way.capturable, is_loop)

        expected = partial(recurrence.in_arrays, sets[0], backward)
        return Workload(list(map(variant, ways)), expected, input_sets=count)

    return Case(
        operation=recurrence.name(backward),
        name=str(shape),
        shape={**shape._asdict(), "dtype": shape.dtype.name},
        tokens=shape.batch * shape.tokens,
        moved_bytes=moved,
        operations=operations(shape, backward, stateless),
        variant_names=[way.name for way in ways],
        make=make,
        needed_bytes=_needed_bytes(shape),
    )
