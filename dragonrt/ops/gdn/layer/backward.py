"""The layer's backward pass: through the norm, the delta rule, and the convolution and gates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.backward import arguments as rule
from dragonrt.ops.gdn.backward.launches import backward
from dragonrt.ops.gdn.layer.forward import Between, up_to_norm, up_to_rule
from dragonrt.ops.gdn.layer.problem import Options, Problem, on_host
from dragonrt.ops.gdn.sequences import Sequences, find_sequences
from dragonrt.ops.gdn.stages import conv_backward, gates, norm
from dragonrt.ops.gdn.stages.sums import sum_partials
from dragonrt.reference.gdn_layer import Gradients
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class Arguments(NamedTuple):
    """`grad_x` is given, and `x_gradient` is a result. It recomputes an o that is not given."""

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
        if x.grad_state:
            checks.state_dtype(x.grad_state)

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.x, "B,T,C")[1])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        problem = Problem(x, options, x.cu_seqlens)
        by_token = x.x_gradient, x.a_gradient, x.b_gradient, x.z_gradient
        sequences = find_sequences(script, x.cu_seqlens, *by_token)
        # h is not kept from the forward pass: it is the largest array, and the quickest to redo.
        between = Between.scratch(script, problem, x.o)
        (up_to_rule if x.o else up_to_norm)(script, problem, sequences, between)
        grad = _scratch_gradients(script, problem, x.x_gradient)

        found = norm.Gradients(grad.o, x.z_gradient, x.gamma_gradient)
        gamma_sum = norm.norm_gate_backward(
            script, between.o, problem.norm, sequences, x.grad_output, found
        )
        _through_rule(script, problem, sequences, x, between, grad)
        weights = gates.Weights(x.a_log_gradient, x.dt_bias_gradient)
        gate_blocks, gate_sums = gates.backward(
            script,
            problem.logits,
            sequences,
            (grad.g, grad.beta),
            gates.Logits(x.a_gradient, x.b_gradient, weights),
        )
        conv_sums = conv_backward.conv_backward(
            script,
            problem.convolution(sequences),
            grad.h,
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


def _scratch_gradients(script: Script, problem: Problem, grad_x: Layout) -> Between:
    """Room for the gradients of a `Between`. That of o waits in x's, which is written last."""
    (batch, tokens, channels), rows = grad_x.shape, problem.inputs.a.shape
    # The rule's backward pass needs v's rows aligned, whatever the size of q and k before them.
    skipped = -(2 * problem.options.key_heads * problem.key_size) % 8
    grad_h = script.scratch_rows(grad_x.dtype, batch, tokens, skipped + channels)
    grad_g, grad_beta = (script.scratch(FLOAT32, *rows) for _ in range(2))
    return Between(grad_h.sliced(2, skipped, channels), problem.split(grad_x)[2], grad_g, grad_beta)


def _through_rule(
    script: Script,
    problem: Problem,
    sequences: Sequences,
    x: Arguments,
    between: Between,
    grad: Between,
) -> None:
    given = (
        *problem.split(between.h),
        between.g,
        between.beta,
        grad.o,
        x.initial_state,
        x.grad_state,
    )
    found = *problem.split(grad.h), grad.g, grad.beta, x.initial_state_gradient
    options = problem.options
    rule_options = rule.Options(options.head_map, "kv", options.precision, options.algorithm)
    inner = script.nested()
    backward(
        inner,
        rule.Arguments(*given, None, problem.scale, *found),
        sequences,
        rule_options,
        consumes_v=True,
    )
    script.include(inner)


LAYER_BACKWARD = _Backward()
