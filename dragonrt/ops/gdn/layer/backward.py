"""The layer's backward pass: through the norm, the delta rule, and the convolution and gates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.backward import arguments as rule
from dragonrt.ops.gdn.backward.launches import backward
from dragonrt.ops.gdn.layer.forward import RuleInputs, convolutions, convolve, run_rule
from dragonrt.ops.gdn.layer.problem import Options, Problem, on_host
from dragonrt.ops.gdn.sequences import Sequences, find_sequences
from dragonrt.ops.gdn.stages import channel_gates, conv_backward, gates, norm
from dragonrt.ops.gdn.stages.sums import sum_partials
from dragonrt.reference.gdn_layer import Gradients
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import PendingLaunch, Script


class Arguments(NamedTuple):
    """`grad_x` is given, and `x_gradient` is a result. Without `o` and `qk`, it recomputes them."""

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
    grad_output: Layout
    grad_history: Layout | None
    grad_state: Layout | None
    o: Layout | None
    qk: Layout | None
    x_gradient: Layout
    a_gradient: Layout
    b_gradient: Layout
    z_gradient: Layout
    conv_weight_gradient: Layout
    conv_bias_gradient: Layout | None
    a_log_gradient: Layout
    dt_bias_gradient: Layout
    gamma_gradient: Layout
    history_gradient: Layout | None
    initial_state_gradient: Layout | None


class _Backward(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = tuple(f"{name}_gradient" for name in Gradients._fields)
    uploads = ("cu_seqlens",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        return list(map(like, x[: len(self.results)]))

    def check(self, x: Arguments, options: Options) -> None:
        problem = Problem(x, options, x.cu_seqlens)
        problem.check()
        checks.dtype(x.grad_output, x.x.dtype)
        checks.shape(x.grad_output, "B,T,Hv,V", x.z.shape)
        validate.floats(x.grad_history, "N,C,W-1", *problem.history_shape)
        validate.floats(x.grad_state, "N,Hv,K,V", *problem.state_shape)
        qk_shape = problem.batch, problem.tokens, problem.qk_channels
        for saved, axes, shape in (x.o, "B,T,Hv,V", x.z.shape), (x.qk, "B,T,2*Hk*K", qk_shape):
            if saved:
                checks.dtype(saved, x.x.dtype)
                checks.shape(saved, axes, shape)
        if x.grad_state:
            checks.state_dtype(x.grad_state)

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.x, "B,T,C")[1])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        problem = Problem(x, options, x.cu_seqlens)
        by_token = x.x_gradient, x.a_gradient, x.b_gradient, x.z_gradient
        sequences = find_sequences(script, x.cu_seqlens, *by_token)
        if x.o and x.qk:
            (given, (_, of_v)), o = convolutions(script, problem, sequences, qk=x.qk), x.o
            of_v.add_to(script)
        else:
            given, o = convolve(script, problem, sequences), script.scratch(x.z.dtype, *x.z.shape)
            run_rule(script, problem, sequences, given, o)
        # The gradient of o waits in x's, which is written last.
        grad_o, grad_h = problem.split(x.x_gradient)[2], _scratch_like_x(script, problem)
        # A decay by channel is large, and its kernels let the gradient replace it.
        grad_g = given.g if problem.by_channel else script.scratch(FLOAT32, *x.a.shape)
        grad = RuleInputs(*problem.split(grad_h), grad_g, script.scratch(FLOAT32, *x.b.shape))

        found = norm.Gradients(grad_o, x.z_gradient, x.gamma_gradient)
        through_norm, gamma_sum = norm.norm_gate_backward(
            script, o, problem.norm, sequences, x.grad_output, found
        )
        _through_rule(script, problem, sequences, x, given, grad_o, grad, through_norm)
        weights = gates.Weights(x.a_log_gradient, x.dt_bias_gradient)
        logits = gates.Logits(x.a_gradient, x.b_gradient, weights)
        through_gates = script, problem.logits, sequences, (grad.g, grad.beta), logits
        if problem.by_channel:
            gate_blocks, gate_sums = gates.Blocks(), channel_gates.backward(*through_gates)
        else:
            gate_blocks, gate_sums = gates.backward(*through_gates)
        conv_sums = conv_backward.conv_backward(
            script,
            problem.convolution(sequences),
            grad_h,
            x.grad_history,
            conv_backward.Gradients(
                x.x_gradient, x.conv_weight_gradient, x.conv_bias_gradient, x.history_gradient
            ),
            gate_blocks,
        )
        sum_partials(script, [gamma_sum, *gate_sums, *conv_sums])

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        layer = on_host(x, options, working_type(x.x, x.initial_state, x.grad_state))
        names = "cu_seqlens", "history", "initial_state", "grad_history", "grad_state"
        given = {name: getattr(x, name) for name in names}
        return layer.backward(x.x, x.a, x.b, x.z, x.grad_output, **given).summed()


def _scratch_like_x(script: Script, problem: Problem) -> Layout:
    """The rule's backward pass needs v's rows aligned, whatever the size of q and k before them."""
    x, skipped = problem.inputs.x, -problem.qk_channels % 8
    padded = script.scratch_rows(x.dtype, *x.shape[:2], skipped + problem.channels)
    return padded.sliced(2, skipped, problem.channels)


def _through_rule(
    script: Script,
    problem: Problem,
    sequences: Sequences,
    x: Arguments,
    inputs: RuleInputs,
    grad_o: Layout,
    grad: RuleInputs,
    through_norm: PendingLaunch,
) -> None:
    given = *inputs, grad_o, x.initial_state, x.grad_state
    found = *grad, x.initial_state_gradient
    options = problem.options
    rule_options = rule.Options(
        head_map=options.head_map,
        precision=options.precision,
        algorithm=options.algorithm,
        split_sequence=options.split_sequence,
    )
    inner = script.nested()
    backward(
        inner,
        rule.Arguments(*given, None, problem.scale, *found),
        sequences,
        rule_options,
        consumes_v=True,
        pending=through_norm,
    )
    script.include(inner)


LAYER_BACKWARD = _Backward()
