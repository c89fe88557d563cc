"""`DeltaLayer.step`: a few tokens a row, on a pool."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dragonrt.ops.gdn.layer import log_step
from dragonrt.ops.gdn.layer.problem import Options, Problem, on_host
from dragonrt.ops.gdn.pool import either
from dragonrt.ops.gdn.pool.logged import LoggedPool
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.serving import step_kernel
from dragonrt.ops.gdn.slots import check_slots, check_write_slots
from dragonrt.ops.gdn.stages.conv import conv
from dragonrt.reference import gdn_pool as reference
from dragonrt.reference.gdn_pool import MOST_STEP_TOKENS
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
    state: Layout
    history: Layout | None
    slots: Layout | None
    write_slots: Layout | None
    out: Layout


class Step(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)
    updates = "state", "history"

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        return [like(x.z, "B,T,Hv,V")]

    def check(self, x: Arguments, options: Options) -> None:
        problem = Problem(x[:9], options, None)
        problem.check()
        problem.check_pool(either.pool_of(x.history, x.state, options.pool_format))
        if problem.tokens > MOST_STEP_TOKENS:
            raise ValueError(
                f"x: expected at most {MOST_STEP_TOKENS} tokens a row in a step, got "
                f"{problem.tokens}. prefill takes any number"
            )
        check_slots(x.state, x.slots, problem.batch)
        if x.write_slots and not x.history:
            raise ValueError("write_slots: expected None on a pool from new_pool, which can rewind")
        if x.write_slots:
            check_write_slots(x.write_slots, problem.batch, x.x.shape[:2])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        pool = either.pool_of(x.history, x.state, options.pool_format)
        problem = Problem((*x[:9], x.history), options, None)
        if isinstance(pool, LoggedPool):
            log_step.launch(script, problem, pool, x.slots, x.out)
            return
        h, slots = script.scratch(x.x.dtype, *x.x.shape), (x.slots, x.write_slots)
        convolution = problem.convolution(Sequences(problem.batch, problem.tokens))
        conv(script, convolution, h, pool.history, *slots)
        arrays = *problem.split(h), x.a, x.b, pool.states, *slots, x.a_log, x.dt_bias
        step_kernel.launch(
            script,
            step_kernel.Arguments(*arrays, x.z, x.gamma, x.out),
            step_kernel.Options(options.gate, options.head_map, eps=options.eps),
            problem.logits.weights,
        )

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        layer = on_host(x, options, working_type(x.x, x.state))
        pool = either.on_host(x, options.pool_format)
        if isinstance(pool, reference.LoggedPool):
            return [reference.logged_step(layer, x[:4], pool, x.slots)]
        return [reference.prefill(layer, x[:4], pool, x.slots, write_slots=x.write_slots)]


LAYER_STEP = Step(**either.NAMES)
