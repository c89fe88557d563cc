"""The layer's forward pass: the convolution with the gates, the delta rule, and the norm."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import choose, validate
from dragonrt.ops.gdn.forward.launches import forward
from dragonrt.ops.gdn.layer.problem import Options, Problem, on_host
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.sequences import Sequences, find_sequences
from dragonrt.ops.gdn.stages import gates
from dragonrt.ops.gdn.stages.conv import conv
from dragonrt.ops.gdn.stages.norm import norm_gate
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.dtypes import FLOAT32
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
    history: Layout | None
    initial_state: Layout | None
    cu_seqlens: Layout | None
    out: Layout
    history_out: Layout | None
    state_out: Layout | None
    o: Layout | None


class Between(NamedTuple):
    """What passes between the stages."""

    h: Layout  # q, k and v, normalised
    o: Layout  # the rule's output
    g: Layout
    beta: Layout

    @classmethod
    def scratch(cls, script: Script, problem: Problem, o: Layout | None = None) -> "Between":
        x, a, _, z = problem.inputs[:4]
        g, beta = (script.scratch(FLOAT32, *a.shape) for _ in range(2))
        h = script.scratch(x.dtype, *x.shape)
        return cls(h, o or script.scratch(z.dtype, *z.shape), g, beta)


def up_to_rule(
    script: Script,
    problem: Problem,
    sequences: Sequences,
    between: Between,
    history_out: Layout | None = None,
) -> None:
    """Fills `between`, all but o."""
    gate_blocks = gates.forward(problem.logits, sequences, between.g, between.beta)
    conv(script, problem.convolution(sequences), between.h, history_out, gate_blocks=gate_blocks)


def up_to_norm(
    script: Script,
    problem: Problem,
    sequences: Sequences,
    between: Between,
    history_out: Layout | None = None,
    state_out: Layout | None = None,
    routes: Layout | None = None,
) -> None:
    """Fills `between`."""
    options, (h, o, g, beta) = problem.options, between
    up_to_rule(script, problem, sequences, between, history_out)
    arrays = *problem.split(h), g, beta, o, problem.inputs.state, state_out
    rule = Rule(
        *arrays, sequences, problem.scale, False, options.head_map == "cyclic", routes=routes
    )
    sizes = problem.key_size, problem.value_size
    design = choose.design(script.target, h.dtype, sizes, options.algorithm, options.precision)
    inner = script.nested()
    forward(inner, design, rule, options.precision)
    script.include(inner)


class _Forward(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = "out", "history_out", "state_out", "o"
    uploads = ("cu_seqlens",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        problem, wide = Problem(x, options, x.cu_seqlens), working_type(x.x, x.initial_state)
        history = Result("N,C,W-1", problem.history_shape, x.x.dtype)
        state = Result("N,Hv,K,V", problem.state_shape, wide)
        states = (history, state) if options.return_state else (None, None)
        return like(x.z, "B,T,Hv,V"), *states, like(x.z) if options.save else None

    def check(self, x: Arguments, options: Options) -> None:
        Problem(x, options, x.cu_seqlens).check()

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.x, "B,T,C")[1])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        problem = Problem(x, options, x.cu_seqlens)
        sequences = find_sequences(script, x.cu_seqlens, *filter(None, (x.out, x.o)))
        # Unless o is saved, the norm works in place, where TMA can write the output.
        between = Between.scratch(script, problem, x.o or (x.out if x.out.tileable else None))
        up_to_norm(script, problem, sequences, between, x.history_out, x.state_out)
        norm_gate(script, between.o, problem.norm, sequences, x.out)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        layer = on_host(x, options, working_type(x.x, x.initial_state))
        return layer.forward(
            *x[:4], cu_seqlens=x.cu_seqlens, history=x.history, initial_state=x.initial_state
        )[:4]


LAYER_FORWARD = _Forward()
