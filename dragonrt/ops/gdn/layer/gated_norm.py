"""The layer's gated norm alone, forward and backward, for `dragonrt.torch.rms_norm_gated`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.stages import norm
from dragonrt.ops.gdn.stages.sums import sum_partials
from dragonrt.reference import gdn, gdn_parts
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class Arguments(NamedTuple):
    x: Layout
    g: Layout
    weight: Layout
    out: Layout


class BackwardArguments(NamedTuple):
    x: Layout
    g: Layout
    weight: Layout
    grad_output: Layout
    x_gradient: Layout
    g_gradient: Layout
    weight_gradient: Layout


class Options(NamedTuple):
    gate: str
    eps: float


def _check(x: Arguments | BackwardArguments, options: Options) -> None:
    checks.one_of("activation", options.gate, validate.GATES)
    validate.epsilon("eps", options.eps)
    batch, tokens, heads, size = checks.rank(x.x, "B,T,H,D")
    checks.floating(x.x)
    if not 1 <= size <= norm.MAX_ROW_SIZE:
        raise ValueError(f"x: expected rows of 1 to {norm.MAX_ROW_SIZE} channels, got {size}")
    validate.token_count("x (all rows)", batch * tokens * heads)
    validate.floats(x.g, "B,T,H,D", *x.x.shape)
    validate.floats(x.weight, "D", size)


def _inputs(
    x: Arguments | BackwardArguments, options: Options
) -> tuple[Layout, norm.GatedNorm, Sequences]:
    gated = norm.GatedNorm(x.g, x.weight, options.eps, options.gate == "silu")
    return x.x, gated, Sequences(*x.x.shape[:2])  # type: ignore[arg-type]


class _Forward(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        return [like(x.x)]

    def check(self, x: Arguments, options: Options) -> None:
        _check(x, options)

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        norm.norm_gate(script, *_inputs(x, options), x.out)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        o = x.x.astype(working_type(x.x))
        return [gdn.norm_and_gate(o, x.g, x.weight, options.eps, options.gate)]


class _Backward(Operation[BackwardArguments, Options]):
    arguments, options = BackwardArguments, Options
    results = "x_gradient", "g_gradient", "weight_gradient"

    def shapes(self, x: BackwardArguments, options: Options) -> Sequence[Result | None]:
        return list(map(like, x[:3]))

    def check(self, x: BackwardArguments, options: Options) -> None:
        _check(x, options)
        checks.dtype(x.grad_output, x.x.dtype)
        checks.shape(x.grad_output, "B,T,H,D", x.x.shape)

    def launches(self, script: Script, x: BackwardArguments, options: Options) -> None:
        arrays = *_inputs(x, options), x.grad_output, norm.Gradients(*x[4:])
        launch, gamma_sum = norm.norm_gate_backward(script, *arrays)
        launch(script, False)
        sum_partials(script, [gamma_sum])

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        o, gate = x.x.astype(working_type(x.x)), (options.eps, options.gate)
        return gdn_parts.norm_and_gate_backward(o, x.g, x.weight, *gate, x.grad_output)


GATED_NORM, GATED_NORM_BACKWARD = _Forward(), _Backward()
