"""The layer's forward pass: the convolution with the gates, the delta rule, and the norm."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import choose, validate
from dragonrt.ops.gdn.forward.launches import forward
from dragonrt.ops.gdn.layer.problem import Options, Problem, on_host
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.sequences import Sequences, find_sequences
from dragonrt.ops.gdn.stages import channel_gates, gates
from dragonrt.ops.gdn.stages.conv import conv
from dragonrt.ops.gdn.stages.norm import norm_gate
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class Arguments(NamedTuple):
    """`o` and `qk` are saved for the backward pass. It makes v anew, since it overwrites it."""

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
    qk: Layout | None


class RuleInputs(NamedTuple):
    """What the convolution gives the rule, with q and k normalised; or the gradients of that."""

    q: Layout
    k: Layout
    v: Layout
    g: Layout
    beta: Layout


def gate_blocks(
    script: Script, problem: Problem, sequences: Sequences, g: Layout, beta: Layout
) -> gates.Blocks:
    """Those that the convolution must lend to compute g and beta."""
    if not problem.by_channel:
        return gates.forward(problem.logits, sequences, g, beta)
    channel_gates.forward(script, problem.logits, sequences, g, beta)
    return gates.Blocks()


def _gates(
    script: Script, problem: Problem, sequences: Sequences
) -> tuple[Layout, Layout, gates.Blocks]:
    """g and beta in scratch memory, and their blocks."""
    g, beta = (script.scratch(FLOAT32, *x.shape) for x in (problem.inputs.a, problem.inputs.b))
    return g, beta, gate_blocks(script, problem, sequences, g, beta)


def convolve(
    script: Script, problem: Problem, sequences: Sequences, history_out: Layout | None = None
) -> RuleInputs:
    """Into scratch memory."""
    x, (g, beta, blocks) = problem.inputs.x, _gates(script, problem, sequences)
    h = script.scratch(x.dtype, *x.shape)
    conv(script, problem.convolution(sequences), h, history_out, gate_blocks=blocks)
    return RuleInputs(*problem.split(h), g, beta)


def convolve_beside(
    qk: Layout,
    script: Script,
    problem: Problem,
    sequences: Sequences,
    history_out: Layout | None = None,
) -> RuleInputs:
    """The same for all but q and k, which `qk` holds."""
    z, (g, beta, blocks) = problem.inputs.z, _gates(script, problem, sequences)
    channels = problem.qk_channels, problem.channels - problem.qk_channels
    v = script.scratch(z.dtype, *z.shape[:2], channels[1])
    conv(
        script,
        problem.convolution(sequences).of_channels(*channels)._replace(normalized_rows=0),
        v,
        history_out and history_out.sliced(1, *channels),
        gate_blocks=blocks,
    )
    return RuleInputs(*problem.split(qk, v), g, beta)


def rule_design(script: Script, problem: Problem, sequences: Sequences) -> choose.Design:
    options, heads = problem.options, sequences.number * problem.heads
    return choose.design(
        script.target,
        problem.inputs.x.dtype,
        (problem.key_size, problem.value_size),
        options.algorithm,
        options.precision,
        by_channel=problem.by_channel,
        may_split=(heads, sequences.tokens) if options.split_sequence else None,
    )


def run_rule(
    script: Script,
    problem: Problem,
    sequences: Sequences,
    given: RuleInputs,
    o: Layout,
    state_out: Layout | None = None,
    routes: Layout | None = None,
) -> None:
    options, arrays = problem.options, (*given, o, problem.inputs.state, state_out)
    rule = Rule(
        *arrays, sequences, problem.scale, False, options.head_map == "cyclic", routes=routes
    )
    inner = script.nested()
    forward(inner, rule_design(script, problem, sequences), rule, options.precision)
    script.include(inner)


def room_for_o(script: Script, out: Layout) -> Layout:
    """The norm works in place, where TMA can write the output."""
    return out if out.tileable else script.scratch(out.dtype, *out.shape)


class Forward(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = "out", "history_out", "state_out", "o", "qk"
    uploads = ("cu_seqlens",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        problem, wide = Problem(x, options, x.cu_seqlens), working_type(x.x, x.initial_state)
        history = Result("N,C,W-1", problem.history_shape, x.x.dtype)
        state = Result("N,Hv,K,V", problem.state_shape, wide)
        states = (history, state) if options.return_state else (None, None)
        qk = Result("B,T,2*Hk*K", (*x.x.shape[:2], problem.qk_channels), x.x.dtype)
        return like(x.z, "B,T,Hv,V"), *states, *((like(x.z), qk) if options.save else (None, None))

    def check(self, x: Arguments, options: Options) -> None:
        Problem(x, options, x.cu_seqlens).check()

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.x, "B,T,C")[1])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        problem = Problem(x, options, x.cu_seqlens)
        sequences = find_sequences(script, x.cu_seqlens, *filter(None, (x.out, x.o, x.qk)))
        if x.qk:
            first = problem.convolution(sequences).of_channels(0, problem.qk_channels)
            history = x.history_out and x.history_out.sliced(1, 0, problem.qk_channels)
            conv(script, first, x.qk, history)
            given = convolve_beside(x.qk, script, problem, sequences, x.history_out)
        else:
            given = convolve(script, problem, sequences, x.history_out)
        o = x.o or room_for_o(script, x.out)
        run_rule(script, problem, sequences, given, o, x.state_out)
        norm_gate(script, o, problem.norm, sequences, x.out)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        layer = on_host(x, options, working_type(x.x, x.initial_state))
        found = layer.forward(
            *x[:4], cu_seqlens=x.cu_seqlens, history=x.history, initial_state=x.initial_state
        )
        return *found[:4], found.h[..., : x.x.shape[2] - math.prod(x.z.shape[2:])]


LAYER_FORWARD = Forward()
