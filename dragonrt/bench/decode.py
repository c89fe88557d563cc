"""`dragonrt bench decode`: a step for each row of a batch, of the rule alone and of the layer."""

from functools import partial

import numpy as np

from dragonrt.bench import layer
from dragonrt.bench.machine import Gpu, Machine
from dragonrt.bench.measure import measure_cases
from dragonrt.bench.workload import Case, Results, Suite, Variant, Workload
from dragonrt.inputs.gdn import (
    HEAD_SIZE,
    HEADS,
    KEY_HEADS,
    VALUE_HEADS,
    DeltaRuleInputs,
    Generator,
)
from dragonrt.inputs.gdn_layer import Geometry, LayerInputs, output_limit
from dragonrt.ops.gdn.layer.delta_layer import DeltaLayer
from dragonrt.ops.gdn.pool.state_pool import StatePool
from dragonrt.ops.gdn.serving.step import gated_delta_rule_step
from dragonrt.reference import gdn as reference
from dragonrt.reference.accuracy import error_limit
from dragonrt.reference.arrays import Array, namespace
from dragonrt.reference.gdn_pool import LOG_TOKENS
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType

BATCHES = (1, 16, 64, 256)
_DRAFTS = 4
_STATE = VALUE_HEADS * HEAD_SIZE * HEAD_SIZE


def suite(machine: Machine) -> Suite:
    cases = [_case(machine, batch, pool) for pool in (FLOAT32, BFLOAT16) for batch in BATCHES]
    cases += [
        _layer_case(machine, batch, pool, tokens)
        for pool, tokens in ((FLOAT32, 1), (BFLOAT16, 1), (FLOAT32, _DRAFTS))
        for batch in BATCHES
    ]
    return Suite(partial(measure_cases, machine, cases), min(case.needed_bytes for case in cases))


def moved_bytes(batch: int, pool: DType) -> int:
    """The state in and out, q, k, v, the output and the gates."""
    token = 2 * 2 * (KEY_HEADS + VALUE_HEADS) * HEAD_SIZE + 8 * VALUE_HEADS
    return batch * (2 * pool.itemsize * _STATE + token)


def input_sets(machine: Machine, batch: int, pool: DType) -> list[DeltaRuleInputs]:
    count = machine.input_sets(batch * pool.itemsize * _STATE)
    generator = Generator(machine.xp, machine.settings.seed)
    sets = (generator.delta_rule(batch, 1, BFLOAT16) for _ in range(count))
    return [x._replace(state=x.state.astype(pool, copy=False)) for x in sets]


def _case(machine: Machine, batch: int, pool: DType) -> Case:
    names = ["direct", "graph"] if isinstance(machine, Gpu) else ["token_loop"]

    def make() -> Workload:
        sets = input_sets(machine, batch, pool)
        first, out = sets[0]._replace(state=sets[0].state.copy()), machine.xp.empty_like(sets[0].v)

        def reset() -> None:
            sets[0].state[...], out[...] = first.state, np.nan

        def call(i: int) -> Results:
            x = sets[i % len(sets)]
            return {"output": gated_delta_rule_step(*x, out=out), "state": x.state}

        limits = {"output": error_limit(BFLOAT16), "state": error_limit(pool)}
        variants = [Variant(name, call, limits, capturable=name == "graph") for name in names]
        return Workload(
            variants, partial(first.expected, form=reference.token_loop), reset, len(sets)
        )

    return Case(
        operation="gated_delta_rule_step",
        name=f"B={batch}, {pool} pool",
        shape={"batch": batch, **HEADS, "dtype": "bfloat16", "pool": pool.name},
        tokens=batch,
        moved_bytes=moved_bytes(batch, pool),
        operations=7 * batch * _STATE,
        variant_names=names,
        make=make,
        needed_bytes=40 * batch * _STATE,  # most of it for the float64 reference
    )


def _layer_case(machine: Machine, batch: int, pool: DType, tokens: int) -> Case:
    name = "graph" if isinstance(machine, Gpu) else "log"
    return Case(
        operation="DeltaLayer.step",
        name=f"B={batch}, {pool} pool" + (f", {tokens} drafts and rewind" if tokens > 1 else ""),
        shape={"batch": batch, "tokens": tokens, **HEADS, "dtype": "bfloat16", "pool": pool.name},
        tokens=batch * tokens,
        moved_bytes=batch * (pool.itemsize * _STATE + layer.moved_bytes("forward", tokens)),
        operations=4 * batch * tokens * _STATE,
        variant_names=[name],
        make=partial(_layer_workload, machine, name, batch, pool, tokens),
        needed_bytes=40 * batch * _STATE,
    )


def busy_pool(
    x: LayerInputs, sets: Array, dtype: DType, lengths: int = LOG_TOKENS
) -> tuple[DeltaLayer, StatePool]:
    """A layer, and a pool in which each row of `sets` names slots that hold x's states.

    As in a server, the logs are at every length, so that each step folds its share of them.
    """
    model = DeltaLayer(x.conv_weight, x.a_log, x.dt_bias, x.gamma, key_heads=x.key_heads)
    pool = model.new_pool(sets.size, dtype=dtype)
    for slots in sets:
        pool.write(slots, x.history, x.initial_state)
        for length in range(1, lengths):
            longer = namespace(slots).where(slots % LOG_TOKENS >= length, slots, -1)
            model.step(x.x[:, :1], x.a[:, :1], x.b[:, :1], x.z[:, :1], pool, slots=longer)
    return model, pool


def _layer_workload(machine: Machine, name: str, batch: int, dtype: DType, tokens: int) -> Workload:
    xp, count = machine.xp, machine.input_sets(batch * dtype.itemsize * _STATE)
    x = LayerInputs.random(xp, Geometry(), batch, tokens, BFLOAT16, seed=machine.settings.seed)
    sets, rejected = xp.arange(count * batch).reshape(count, batch), xp.arange(batch) % tokens
    model, pool = busy_pool(x, sets, dtype, LOG_TOKENS if isinstance(machine, Gpu) else 1)

    def call(i: int) -> Results:
        output = model.step(x.x, x.a, x.b, x.z, pool, slots=sets[i % count])
        if tokens > 1:
            pool.rewind(sets[i % count], rejected)
        return {"output": output}

    def expected() -> Results:
        history, state = pool.read(sets[0])
        return x._replace(conv_bias=None, history=history, initial_state=state).expected()._asdict()

    return Workload([Variant(name, call, output_limit(BFLOAT16))], expected, input_sets=count)
