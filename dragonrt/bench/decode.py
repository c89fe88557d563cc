"""`dragonrt bench decode`: one token of `gated_delta_rule_step` for each row of a batch."""

from functools import partial

import numpy as np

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
from dragonrt.ops.gdn.serving.step import gated_delta_rule_step
from dragonrt.reference import gdn as reference
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType

BATCHES = (1, 16, 64, 256)
_STATE = VALUE_HEADS * HEAD_SIZE * HEAD_SIZE


def suite(machine: Machine) -> Suite:
    cases = [_case(machine, batch, pool) for pool in (FLOAT32, BFLOAT16) for batch in BATCHES]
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
