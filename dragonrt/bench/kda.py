"""`dragonrt bench kda`: the delta rule with a decay for each channel, forward and backward."""

from collections.abc import Sequence
from functools import partial

from dragonrt.bench.gdn import checked_lengths
from dragonrt.bench.machine import Gpu, Machine
from dragonrt.bench.measure import measure_cases
from dragonrt.bench.workload import Case, Results, Suite, Variant, Workload
from dragonrt.inputs import kda
from dragonrt.inputs.gdn import HEAD_SIZE
from dragonrt.inputs.gdn_backward import gradient_limits
from dragonrt.ops.gdn.delta_rule import gated_delta_rule
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.dtypes import BFLOAT16

DEFAULT_LENGTHS = (1024, 8192)
HEADS = kda.HEADS
_OPERATIONS = {"forward": 6, "backward": 16}  # a token, for each entry of the state


def suite(machine: Machine, lengths: Sequence[int] = DEFAULT_LENGTHS) -> Suite:
    lengths = checked_lengths(lengths)
    kinds = kda.GATES if isinstance(machine, Gpu) else ("mixed",)
    cases = [
        _case(machine, direction, tokens, kind)
        for direction in _OPERATIONS
        for kind in kinds
        for tokens in lengths
    ]
    needed = cases[lengths.index(max(lengths))].needed_bytes
    return Suite(partial(measure_cases, machine, cases), needed, {"lengths": lengths})


def moved_bytes(direction: str, tokens: int) -> int:
    """The inputs and the output, and the states. Backwards, also the inputs' gradients."""
    inputs = HEADS * (tokens * (10 * HEAD_SIZE + 4) + 4 * HEAD_SIZE**2)
    results = HEADS * (tokens * 2 * HEAD_SIZE + 4 * HEAD_SIZE**2)
    return inputs * (1 if direction == "forward" else 2) + results


def _case(machine: Machine, direction: str, tokens: int, kind: str) -> Case:
    moved = moved_bytes(direction, tokens)
    heads = {"key_heads": HEADS, "value_heads": HEADS, "head_size": HEAD_SIZE}
    return Case(
        operation="gated_delta_rule" + "_backward" * (direction == "backward"),
        name=f"1x{tokens}, {kind} decay by channel",
        shape={"batch": 1, "tokens": tokens, **heads, "dtype": "bfloat16"},
        tokens=tokens,
        moved_bytes=moved,
        operations=_OPERATIONS[direction] * tokens * HEADS * HEAD_SIZE**2,
        variant_names=[direction],
        make=partial(_workload, machine, direction, tokens, kind),
        needed_bytes=(2 * machine.input_sets(moved) + 8) * moved,  # with the float64 results
    )


def _workload(machine: Machine, direction: str, tokens: int, kind: str) -> Workload:
    count, seed = machine.input_sets(moved_bytes(direction, tokens)), machine.settings.seed
    sets = [kda.random(machine.xp, tokens, BFLOAT16, kind, HEADS, seed + i) for i in range(count)]

    def forward(i: int) -> Results:
        x = sets[i % count]
        return gated_delta_rule(*x[:5], initial_state=x.initial_state)._asdict()

    def backward(i: int) -> Results:
        return sets[i % count].call()._asdict()

    if direction == "forward":
        variant = Variant(direction, forward, error_limit(BFLOAT16), machine.float_unit)
        return Workload([variant], kda.of_forward(sets[0]).expected, input_sets=count)
    variant = Variant(direction, backward, gradient_limits(BFLOAT16), machine.float_unit)
    return Workload([variant], lambda: sets[0].expected()._asdict(), input_sets=count)
