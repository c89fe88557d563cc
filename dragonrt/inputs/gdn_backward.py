"""Random inputs for `gated_delta_rule_backward`, its float64 results and their error limits."""

from typing import Any, NamedTuple

from dragonrt.inputs.gdn import Generator
from dragonrt.ops.gdn.backward.gradients import DeltaRuleGradients, gated_delta_rule_backward
from dragonrt.reference import gdn_backward as reference
from dragonrt.reference.accuracy import gradient_error_limit
from dragonrt.reference.arrays import Array


class BackwardInputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    grad_output: Array
    initial_state: Array
    grad_state: Array

    @classmethod
    def random(
        cls, generator: Generator, batch: int, tokens: int, dtype: Any, sequences: int | None = None
    ) -> "BackwardInputs":
        x = generator.delta_rule(batch, tokens, dtype)
        state = x.state if sequences is None else generator.delta_rule(sequences, 0, dtype).state
        grad = generator.uniform(-1, 1, *x.v.shape).astype(dtype)
        return cls(*x[:5], grad, state, generator.uniform(-0.05, 0.05, *state.shape))

    def call(self, **options: Any) -> DeltaRuleGradients:
        return gated_delta_rule_backward(**self._asdict(), **options)

    def expected(self, **options: Any) -> DeltaRuleGradients:
        return DeltaRuleGradients(*reference.gated_delta_rule_backward(**self._asdict(), **options))


def gradient_limits(dtype: Any, precision: str = "highest") -> dict[str, float]:
    return {
        name: gradient_error_limit(precision, dtype, "decay" if name in ("g", "beta") else "input")
        for name in DeltaRuleGradients._fields
    }
