"""The layer up to its delta rule, from which a rank finds its piece's transition."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dragonrt.ops.gdn.layer.forward import gate_blocks
from dragonrt.ops.gdn.layer.problem import Options, Problem, on_host
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.stages.conv import conv
from dragonrt.runtime.declaration import Result, like
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script


class Arguments(NamedTuple):
    """`z` and `gamma` give only their sizes. `h` holds q, k and v."""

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
    h: Layout
    g: Layout
    beta: Layout


class _RuleInputs(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = "h", "g", "beta"

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result | None]:
        return like(x.x), *(Result("...", y.shape, working_type(x.x)) for y in (x.a, x.b))

    def check(self, x: Arguments, options: Options) -> None:
        Problem(x[: self.inputs], options, None).check()

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        problem = Problem(x[: self.inputs], options, None)
        sequences = Sequences(problem.batch, problem.tokens)
        blocks = gate_blocks(script, problem, sequences, x.g, x.beta)
        conv(script, problem.convolution(sequences), x.h, None, gate_blocks=blocks)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        layer = on_host(x, options, working_type(x.x))
        return layer.before_rule(x.x, x.a, x.b, x.history, None)[:3]


RULE_INPUTS = _RuleInputs()
