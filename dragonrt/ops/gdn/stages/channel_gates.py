"""The launches of kernels/gdn/layer/channel_gates.cuh."""

from dataclasses import dataclass

from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.stages.gates import WEIGHTS, Logits
from dragonrt.ops.gdn.stages.runs import RUNS, Runs
from dragonrt.ops.gdn.stages.sums import Sum
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import FLOAT32, DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

_FORWARD_RUN = 16
_BACKWARD_RUN = 32  # longer, since each run leaves partial sums
_CALL = Struct(
    "gdn::channel_gates::Call",
    a=View(4),
    b=View(3),
    g=View(4),
    beta=View(3),
    grad_a=View(4),
    grad_b=View(3),
    a_log_partials=View(2),
    dt_bias_partials=View(3),
    weights=WEIGHTS,
    runs=RUNS,
    heads=I32,
    channels=I32,
)


@dataclass(frozen=True)
class ChannelGates(PdlConfig):
    template = "gdn/layer/channel_gates"
    parameters = (_CALL,)
    threads = 128
    a: DType
    b: DType
    vectorized: bool  # a holds aligned quads, and so the dense arrays like it do too
    backward: bool


def forward(script: Script, x: Logits, sequences: Sequences, g: Layout, beta: Layout) -> None:
    unused = dict.fromkeys(("grad_a", "grad_b", "a_log_partials", "dt_bias_partials"))
    _launch(script, x, Runs(sequences, _FORWARD_RUN), False, g=g, beta=beta, **unused)


def backward(
    script: Script, x: Logits, sequences: Sequences, given: tuple[Layout, Layout], found: Logits
) -> list[Sum]:
    """From the gradients of g and beta to those of `x`, which go to `found`."""
    runs, (heads, channels) = Runs(sequences, _BACKWARD_RUN), x.a.shape[2:]
    a_log, dt_bias = (script.scratch(FLOAT32, runs.number, heads, *n) for n in ((), (channels,)))
    gradients = {"g": given[0], "beta": given[1], "grad_a": found.a, "grad_b": found.b}
    _launch(script, x, runs, True, **gradients, a_log_partials=a_log, dt_bias_partials=dt_bias)
    sums = (a_log.with_axis(1), found.weights.a_log), (dt_bias, found.weights.dt_bias)
    return [Sum(partials, total) for partials, total in sums if total]


def _launch(
    script: Script, x: Logits, runs: Runs, is_backward: bool, **arrays: Layout | None
) -> None:
    heads, channels = x.a.shape[2:]
    config = ChannelGates(x.a.dtype, x.b.dtype, x.a.holds_quads, is_backward)
    packed = {"weights": x.weights.pack(), "runs": runs.pack()}
    call = _CALL(a=x.a, b=x.b, **arrays, **packed, heads=heads, channels=channels)
    script.launch(config, ceil_div(runs.number * heads, config.threads // 32), call)
