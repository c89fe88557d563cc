"""`DeltaLayer.prefill`: the forward pass, from the slots of a pool and into them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.layer.forward import convolve, room_for_o, rule_design, run_rule
from dragonrt.ops.gdn.layer.problem import Options, Problem, on_host
from dragonrt.ops.gdn.pool import either
from dragonrt.ops.gdn.pool.route import route, zero_padding
from dragonrt.ops.gdn.sequences import find_sequences
from dragonrt.ops.gdn.slots import check_slots
from dragonrt.ops.gdn.stages.norm import norm_gate
from dragonrt.reference import gdn_pool as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.dtypes import FLOAT32, INDICES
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
    fresh: Layout | None
    cu_seqlens: Layout | None
    out: Layout


class _Prefill(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)
    updates = "state", "history"
    uploads = ("cu_seqlens",)

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        return [like(x.z, "B,T,Hv,V")]

    def check(self, x: Arguments, options: Options) -> None:
        problem = Problem(x[:9], options, x.cu_seqlens)
        problem.check()
        problem.check_pool(either.pool_of(x.history, x.state, options.pool_format))
        count = problem.state_shape[0]
        check_slots(x.state, x.slots, count, "N")
        for given, types in (x.write_slots, INDICES), (x.fresh, (np.dtype(bool),)):
            if given:
                checks.dtype(given, *types)
                checks.shape(given, "N", (count,))

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.x, "B,T,C")[1])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        pool = either.pool_of(x.history, x.state, options.pool_format)
        problem = Problem(x[:9], options, x.cu_seqlens)
        sequences = find_sequences(script, x.cu_seqlens, x.out)
        # Routes give a sequence one state, and a split one has a state for each piece. It has few
        # heads, so that copying its states costs little.
        routed = rule_design(script, problem, sequences).cut is None
        if not routed:  # a shorter call will be routed, and must compile nothing
            unsplit = script.nested()
            self.launches(unsplit, x, options._replace(split_sequence=False))
            script.precompile(*unsplit.configs)
        current, writable = (pool.current_states, pool.writable_states) if routed else (None, None)
        history = script.scratch(FLOAT32, *problem.history_shape)
        copies = _copies(script, pool, problem, needed=not current)
        routes = route(script, pool, copies, x.slots, x.write_slots, x.fresh)
        pool.read(script, routes.sources, history, None if current else copies, routed)

        problem = Problem((*x[:9], history, current or copies), options, x.cu_seqlens)
        given, o = convolve(script, problem, sequences, history), room_for_o(script, x.out)
        state_out = writable or copies
        run_rule(script, problem, sequences, given, o, state_out, routes.states if routed else None)
        norm_gate(script, o, problem.norm, sequences, x.out)

        pool.write(script, routes.targets, history, None if writable else copies)
        if x.slots:
            zero_padding(script, pool, x.slots, sequences, x.out)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        layer = on_host(x, options, working_type(x.x, x.state))
        given = x.slots, x.cu_seqlens, x.write_slots, x.fresh
        return [reference.prefill(layer, x[:4], either.on_host(x, options.pool_format), *given)]


def _copies(script: Script, pool: either.Pool, problem: Problem, needed: bool) -> Layout:
    """Float32 states, one for each sequence, whose dense axis is the pool's."""
    count, heads, rows, columns = problem.state_shape
    if not needed:  # they take no memory, since the rule works in the pool
        return script.scratch(FLOAT32, count, 0)
    if abs(pool.states.strides[2]) < abs(pool.states.strides[3]):
        return script.scratch(FLOAT32, count, heads, columns, rows).transposed()
    return script.scratch(FLOAT32, count, heads, rows, columns)


LAYER_PREFILL = _Prefill(**either.NAMES)
