"""`dragonrt.gdn_gates`: from logits to the delta rule's g and beta."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dragonrt.ops.gdn.stages.gates import WEIGHTS, Weights
from dragonrt.ops.params import FLAT, Flat
from dragonrt.reference import gdn_parts as reference
from dragonrt.runtime import checks
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.declaration import NoOptions, Result
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.params import I64, POINTER, Struct
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div
from dragonrt.runtime.streams import Stream

_CALL = Struct(
    "gdn::gates::Call", a=FLAT, b=FLAT, g=POINTER, beta=POINTER, weights=WEIGHTS, heads=I64
)


class GatesResult(NamedTuple):
    g: Array
    beta: Array


def gdn_gates(
    a: Array, b: Array, a_log: Array, dt_bias: Array, *, stream: Stream = None
) -> GatesResult:
    """g = -exp(a_log) softplus(a + dt_bias) and beta = sigmoid(b), both float32 and shaped like a.

    a and b are [...,Hv], and a_log and dt_bias [Hv], each of any float type.
    """
    return GatesResult(*GATES.run((a, b, a_log, dt_bias), (), stream))


@dataclass(frozen=True)
class Gates(PdlConfig):
    template = "gdn/layer/gates"
    parameters = (_CALL,)
    a: DType
    b: DType
    dense: bool


class Arguments(NamedTuple):
    a: Layout
    b: Layout
    a_log: Layout
    dt_bias: Layout
    g: Layout
    beta: Layout


class _Gates(Operation[Arguments, NoOptions]):
    arguments, options = Arguments, NoOptions
    results = "g", "beta"

    def shapes(self, x: Arguments, options: NoOptions) -> Sequence[Result]:
        return [Result("...,Hv", x.a.shape, working_type(x.a))] * 2

    def check(self, x: Arguments, options: NoOptions) -> None:
        if not x.a.shape:
            raise ValueError("a: expected shape [...,Hv], got []")
        for array in x[:4]:
            checks.floating(array)
        checks.shape(x.b, "...,Hv", x.a.shape)
        for array in (x.a_log, x.dt_bias):
            checks.shape(array, "Hv", x.a.shape[-1:])

    def launches(self, script: Script, x: Arguments, options: NoOptions) -> None:
        a, b = Flat(x.a), Flat(x.b)
        config = Gates(x.a.dtype, x.b.dtype, a.dense and b.dense)
        # One row of a wider projection is dense, and several are not.
        script.precompile(Gates(x.a.dtype, x.b.dtype, not config.dense))
        weights, heads = Weights(x.a_log, x.dt_bias).pack(), x.a.shape[-1]
        call = _CALL(a=a.packed, b=b.packed, g=x.g, beta=x.beta, weights=weights, heads=heads)
        script.launch(config, ceil_div(x.a.size, config.threads), call)

    def on_host(self, x: Any, options: NoOptions) -> Sequence[Array]:
        return reference.gates(*x[:4])


GATES = _Gates()
