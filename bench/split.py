"""One long sequence with few heads: `split_sequence` beside dragonrt's own default."""

from collections.abc import Sequence

import dragonrt
from bench.measurement import Measurement, microseconds, nearest_to_limit
from dragonrt.bench.machine import Gpu
from dragonrt.inputs.gdn import DeltaRuleInputs, Generator
from dragonrt.inputs.gdn_backward import BackwardInputs, gradient_limits
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.dtypes import BFLOAT16
from dragonrt.runtime.layout import Array


def against_unsplit(
    gpu: Gpu, heads: Sequence[int], tokens: int, backward: bool, by_channel: bool = False
) -> Measurement:
    generator = Generator(gpu.xp, 0, *heads, by_channel=by_channel)
    x = BackwardInputs.random(generator, 1, tokens, BFLOAT16)

    def call(split: bool) -> Sequence[Array]:
        if backward:
            return x.call(split_sequence=split)
        return dragonrt.gated_delta_rule(
            *x[:5], initial_state=x.initial_state, split_sequence=split
        )

    if backward:
        exact, limits = list(x.expected()), list(gradient_limits(BFLOAT16).values())
    else:
        exact = list(DeltaRuleInputs(*x[:5], x.initial_state).expected().values())
        limits = [error_limit(BFLOAT16)] * 2
    accuracy = nearest_to_limit(zip(call(True), exact, limits, strict=True))
    ours, whole = microseconds(gpu, lambda _: call(True)), microseconds(gpu, lambda _: call(False))
    case = f"`gated_delta_rule{'_backward' * backward}` bfloat16, 1 x {tokens}"
    case += f", {heads[0]}/{heads[1]} heads, split"
    return Measurement(case, "us", ours, "unsplit", whole, *accuracy)
