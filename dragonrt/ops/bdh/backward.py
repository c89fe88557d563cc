"""The layer's backward pass. It recomputes X, Q and Y, whose gradients then take their places."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.bdh import attention, kernels, norms
from dragonrt.ops.bdh.problem import NUMBER_CHECKS, OnHost, Options, Problem, host_positions
from dragonrt.ops.bdh.stages import Stages, flat
from dragonrt.ops.recurrent.backward import Arrays
from dragonrt.ops.recurrent.common import check_states
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Array, Layout, Scalar, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class Arguments(NamedTuple):
    """It recomputes what the forward pass can save, unless `context` and `update` are given."""

    x: Layout
    encoder: Layout
    encoder_v: Layout
    decoder: Layout
    rho: Layout | None
    position: Layout | Scalar | None
    seed: Layout | Scalar | None
    grad_output: Layout
    grad_rho: Layout | None
    context: Layout | None
    update: Layout | None
    scores: Layout | None
    x_gradient: Layout
    encoder_gradient: Layout
    encoder_v_gradient: Layout
    decoder_gradient: Layout
    rho_gradient: Layout | None


class _Backward(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = Arguments._fields[-5:]
    uploads = ("position",)
    number_checks = NUMBER_CHECKS

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        return list(map(like, x[:5]))

    def check(self, x: Arguments, options: Options) -> None:
        problem = Problem(x, options)
        problem.check()
        checks.dtype(x.grad_output, x.x.dtype)
        checks.shape(x.grad_output, "B,T,D", x.x.shape)
        check_states(problem.state(), x.rho, x.grad_rho)
        for saved, expected in zip((x.context, x.update, x.scores), problem.saved, strict=True):
            if saved and expected:
                checks.dtype(saved, expected.dtype)
                checks.shape(saved, expected.axes, expected.shape)

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return host_positions(indices)

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        problem = Problem(x, options)
        stages, width = Stages(script, problem), problem.width
        saved = x.context, x.update
        is_saved = all(y and y.strides[-1] == y.dtype.itemsize for y in saved)  # in dense rows
        given_context, given_update = saved if is_saved else (None, None)
        context, update = given_context or stages.new(width), stages.update(given_update)
        normalized, grad_update = stages.new(width), stages.new(width, heads=1)
        # x's gradient is the sum of those through the residual, the attention's values and X.
        terms = script.scratch_rows(FLOAT32, 3, *update.shape)
        by_residual, by_value, by_fired = (
            terms.sliced(0, i, 1).permuted(1, 2, 3, 4) for i in range(3)
        )
        context_norm = norms.of_context(context, normalized)
        rows = x.x.with_axis(1), x.grad_output.with_axis(1)
        output_norm = norms.through_output(update, *rows, grad_update, by_residual)

        fired, query = stages.encode((context_norm, output_norm) if is_saved else ())
        gated, scores = stages.new(problem.neurons), x.scores
        if not is_saved:
            square = problem.saved[2]
            scores = square and script.scratch(square.dtype, *square.shape)
            attention.attend(stages, query, context, None, scores, context_norm)
        stages.gate(normalized, fired, gated)
        if not is_saved:
            stages.decode(gated, update, output_norm)

        steps, grad_update = stages.steps, stages.for_each_head(flat(grad_update))
        grad_decoder = problem.by_head(x.decoder_gradient).batched()
        steps.long_product(flat(gated).transposed(), grad_update.transposed(), grad_decoder)
        operands = grad_update, stages.decoder, flat(gated), flat(fired)
        steps.product_with_twin(
            *operands, kernels.GATE_BACKWARD, dropout_scale=problem.dropout_scale
        )

        grad_context = stages.new(width)
        _encoder_gradient(stages, normalized, gated, x.encoder_v_gradient)
        through_norm = norms.through_context(context, grad_context)
        stages.long_product_and_norm(
            flat(gated), stages.encoder_v, flat(grad_context), through_norm
        )
        states = x.rho, x.grad_rho, x.rho_gradient
        arrays = Arrays(query, stages.x, grad_context, gated, by_value, *states, None)
        attention.attend_backward(stages, arrays, scores, fired)
        _encoder_gradient(stages, stages.x, fired, x.encoder_gradient)
        steps.long_product(flat(fired), stages.encoder, flat(by_fired))
        steps.weigh(terms, x.x_gradient.with_axis(1))

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        call = OnHost(x, options, working_type(x.x, x.rho, x.grad_rho))
        given = x.grad_output.astype(call.x.dtype), call.state(x.grad_rho)
        return call.layer.backward(call.x, call.state(x.rho), call.positions, *given, *call.dropout)


def _encoder_gradient(stages: Stages, rows: Layout, grad: Layout, grad_weight: Layout) -> None:
    """From the gradient of rows * weight to the weight's."""
    columns = stages.for_each_head(flat(rows)).transposed()
    stages.steps.long_product(columns, flat(grad).transposed(), grad_weight.batched())


BDH_BACKWARD = _Backward()
