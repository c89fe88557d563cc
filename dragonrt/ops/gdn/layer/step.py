"""The layer for a few tokens a row, in two launches, on a history and a state that it updates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dragonrt.ops.gdn.layer.problem import Options, Problem, on_host
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.serving import step_kernel
from dragonrt.ops.gdn.stages.conv import conv
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class Arguments(NamedTuple):
    x: Layout
    a: Layout
    b: Layout
    z: Layout
    conv_weight: Layout
    conv_bias: Layout | None
    a_log: Layout
    dt_bias: Layout
    gamma: Layout
    history: Layout
    state: Layout
    out: Layout


class _Step(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)
    updates = "history", "state"

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        return [like(x.z, "B,T,Hv,V")]

    def check(self, x: Arguments, options: Options) -> None:
        Problem(x, options, None).check()

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        problem = Problem(x, options, None)
        h = script.scratch(x.x.dtype, *x.x.shape)
        conv(script, problem.convolution(Sequences(problem.batch, problem.tokens)), h, x.history)
        arrays = *problem.split(h), x.a, x.b, x.state, None, None, x.a_log, x.dt_bias
        step_kernel.launch(
            script,
            step_kernel.Arguments(*arrays, x.z, x.gamma, x.out),
            step_kernel.Options(options.gate, options.head_map, eps=options.eps),
            problem.logits.weights,
        )

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        layer = on_host(x, options, working_type(x.x, x.state))
        output, x.history[...], x.state[...], *_ = layer.forward(
            *x[:4], history=x.history, initial_state=x.state
        )
        return [output]


LAYER_STEP = _Step()
