"""The layer's forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.bdh import attention, gate_decode, norms, token
from dragonrt.ops.bdh.backward import BDH_BACKWARD
from dragonrt.ops.bdh.problem import NUMBER_CHECKS, OnHost, Options, Problem, host_positions
from dragonrt.ops.bdh.stages import Stages
from dragonrt.ops.recurrent.common import check_states, state_type
from dragonrt.ops.recurrent.configs import Mask
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.layout import Array, Layout, Scalar, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class Arguments(NamedTuple):
    """The last three are a, z and the attention's P, which are saved for the backward pass."""

    x: Layout
    encoder: Layout
    encoder_v: Layout
    decoder: Layout
    rho: Layout | None
    position: Layout | Scalar | None
    seed: Layout | Scalar | None
    out: Layout
    rho_out: Layout | None
    context: Layout | None
    update: Layout | None
    scores: Layout | None


class _Forward(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = "out", "rho_out", "context", "update", "scores"
    in_place = {"out": "x", "rho_out": "rho"}
    uploads = ("position",)
    number_checks = NUMBER_CHECKS

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        problem = Problem(x, options)
        rho = problem.state(state_type(x.rho_out, x.x, x.rho)) if options.return_state else None
        return like(x.x, "B,T,D"), rho, *(problem.saved if options.save else [None] * 3)

    def check(self, x: Arguments, options: Options) -> None:
        problem = Problem(x, options)
        problem.check()
        check_states(problem.state(), x.rho, x.rho_out)

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return host_positions(indices)

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        problem = Problem(x, options)
        if token.serves(problem):
            token.launch(script, problem, x.out, x.rho_out)
            return
        stages = Stages(script, problem)
        (fired, query), context = stages.encode(), x.context or stages.new(problem.width)
        is_one_kernel = gate_decode.serves(stages)  # which takes LN(a) itself
        normalized = stages.new(problem.width) if x.context and not is_one_kernel else context
        context_norm = None if is_one_kernel else norms.of_context(context, normalized)
        attention.attend(stages, query, context, x.rho_out, x.scores, context_norm)
        update = stages.update(x.update)
        output_norm = norms.of_output(update, x.x.with_axis(1), x.out.with_axis(1))
        if is_one_kernel:
            gate_decode.launch(stages, context, fired, update, output_norm)
        else:
            stages.gate(normalized, fired, fired)
            stages.decode(fired, update, output_norm)
        if options.save:  # both passes' kernels then compile side by side
            later = BDH_BACKWARD.script(script.target, options, **x._asdict(), grad_output=x.out)
            script.precompile(*later.configs)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        call = OnHost(x, options, working_type(x.x, x.rho, x.rho_out))
        found = call.layer.forward(call.x, call.state(x.rho), call.positions, *call.dropout)
        scores = None
        if options.save and Problem(x, options).is_one_chunk:
            query = np.pad(found.query, [(0, 0), (0, 0), (0, -x.x.shape[1] % Mask.side), (0, 0)])
            scores = np.tril(query @ query.swapaxes(2, 3), -1)
        return *found[:4], scores


BDH_FORWARD = _Forward()
