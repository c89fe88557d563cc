"""The layer's forward pass: the convolution with the gates, the delta rule, and the norm."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import choose, validate
from dragonrt.ops.gdn.forward.launches import forward
from dragonrt.ops.gdn.layer import overlap
from dragonrt.ops.gdn.layer.problem import Options, Problem, on_host
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.sequences import Sequences, find_sequences
from dragonrt.ops.gdn.stages import channel_gates, gates
from dragonrt.ops.gdn.stages.conv import ConvLaunch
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


def convolutions(
    script: Script,
    problem: Problem,
    sequences: Sequences,
    history_out: Layout | None = None,
    qk: Layout | None = None,
) -> tuple[RuleInputs, list[ConvLaunch]]:
    """Where the rule's inputs lie, and the launches that are to write them.

    They lie in scratch memory. If `qk` is given, q and k lie there, and have the first launch.
    """
    x, (g, beta, blocks) = problem.inputs.x, _gates(script, problem, sequences)
    whole = problem.convolution(sequences)
    if qk is None:
        h = script.scratch(x.dtype, *x.shape)
        return RuleInputs(*problem.split(h), g, beta), [ConvLaunch(whole, h, history_out, blocks)]
    v = script.scratch(x.dtype, *x.shape[:2], problem.channels - problem.qk_channels)
    of_qk, of_v = (0, qk.shape[2]), (qk.shape[2], v.shape[2])
    histories = [history_out and history_out.sliced(1, *channels) for channels in (of_qk, of_v)]
    return RuleInputs(*problem.split(qk, v), g, beta), [
        ConvLaunch(whole.of_channels(*of_qk), qk, histories[0]),
        ConvLaunch(whole.of_channels(*of_v)._replace(normalized_rows=0), v, histories[1], blocks),
    ]


def convolve(
    script: Script, problem: Problem, sequences: Sequences, history_out: Layout | None = None
) -> RuleInputs:
    """Into scratch memory."""
    given, (launch,) = convolutions(script, problem, sequences, history_out)
    launch.add_to(script)
    return given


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
    inner, rule = script.nested(), _rule(problem, sequences, given, o, state_out)
    design = rule_design(script, problem, sequences)
    forward(inner, design, rule._replace(routes=routes), problem.options.precision)
    script.include(inner)


def _rule(
    problem: Problem, sequences: Sequences, given: RuleInputs, o: Layout, state_out: Layout | None
) -> Rule:
    arrays, cyclic = (
        (*given, o, problem.inputs.state, state_out),
        problem.options.head_map == "cyclic",
    )
    return Rule(*arrays, sequences, problem.scale, False, cyclic)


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
        given, launches = convolutions(script, problem, sequences, x.history_out, x.qk)
        o = x.o or room_for_o(script, x.out)
        rule, ready_tokens = _rule(problem, sequences, given, o, x.state_out), 0
        if overlap.serves(script.target, rule_design(script, problem, sequences), rule):
            ready_tokens = overlap.launch(script, launches, rule)
        else:
            for launch in launches:
                launch.add_to(script)
            run_rule(script, problem, sequences, given, o, x.state_out)
        norm_gate(script, o, problem.norm, sequences, x.out, ready_tokens=ready_tokens)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        layer = on_host(x, options, working_type(x.x, x.initial_state))
        found = layer.forward(
            *x[:4], cu_seqlens=x.cu_seqlens, history=x.history, initial_state=x.initial_state
        )
        return *found[:4], found.h[..., : x.x.shape[2] - math.prod(x.z.shape[2:])]


LAYER_FORWARD = Forward()
