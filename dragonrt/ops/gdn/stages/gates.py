"""The gates' part of the convolution's launches: kernels/gdn/layer/gate_runs.cuh."""

from typing import NamedTuple

from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.stages.runs import RUNS, Runs
from dragonrt.ops.gdn.stages.sums import Sum
from dragonrt.ops.params import ANY_FLOATS, any_floats
from dragonrt.runtime.dtypes import FLOAT32, DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import F32, I32, Packed, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

THREADS = 128  # of a block of the convolution
_FORWARD_RUN = 8
_BACKWARD_RUN = 16  # longer, since each run leaves partial sums

WEIGHTS = Struct(
    "gdn::gates::Weights",
    a_log=ANY_FLOATS,
    dt_bias=ANY_FLOATS,
    bounded=I32,
    lower_bound=F32,
    beta_scale=F32,
)
_LOGITS = Struct(
    "gdn::gate_runs::Logits",
    a=View(3),
    b=View(3),
    weights=WEIGHTS,
    runs=RUNS,
    heads=I32,
    blocks=I32,
)
FORWARD = Struct("gdn::gate_runs::Forward", logits=_LOGITS, g=View(3), beta=View(3))
BACKWARD = Struct(
    "gdn::gate_runs::Backward",
    logits=_LOGITS,
    **dict.fromkeys(("grad_g", "grad_beta", "grad_a", "grad_b", "partials"), View(3)),
)


class Weights(NamedTuple):
    a_log: Layout | None
    dt_bias: Layout | None
    beta_scale: float = 1.0
    lower_bound: float | None = None

    def pack(self) -> Packed:
        return WEIGHTS(
            a_log=any_floats(self.a_log),
            dt_bias=any_floats(self.dt_bias),
            bounded=self.lower_bound is not None,
            lower_bound=self.lower_bound,
            beta_scale=self.beta_scale,
        )


class Logits(NamedTuple):
    a: Layout  # [B,T,Hv], or [B,T,Hv,K] for channel_gates.py
    b: Layout
    weights: Weights


class Blocks(NamedTuple):
    """What the gates add to a launch of the convolution."""

    number: int = 0
    call: Packed | None = None
    types: tuple[DType | None, DType | None] = None, None  # of a and b


def forward(x: Logits, sequences: Sequences, g: Layout, beta: Layout) -> Blocks:
    blocks, logits = _logits(x, Runs(sequences, _FORWARD_RUN))
    return Blocks(blocks, FORWARD(logits=logits, g=g, beta=beta), (x.a.dtype, x.b.dtype))


def backward(
    script: Script, x: Logits, sequences: Sequences, given: tuple[Layout, Layout], found: Logits
) -> tuple[Blocks, list[Sum]]:
    """From the gradients of g and beta to those of `x`, which go to `found`."""
    runs = Runs(sequences, _BACKWARD_RUN)
    blocks, logits = _logits(x, runs)
    partials = script.scratch(FLOAT32, runs.number, 2, x.a.shape[2])
    call = BACKWARD(
        logits=logits,
        grad_g=given[0],
        grad_beta=given[1],
        grad_a=found.a,
        grad_b=found.b,
        partials=partials,
    )
    totals = found.weights.a_log, found.weights.dt_bias
    sums = [Sum(partials.sliced(1, i, 1), total) for i, total in enumerate(totals) if total]
    return Blocks(blocks, call, (x.a.dtype, x.b.dtype)), sums


def _logits(x: Logits, runs: Runs) -> tuple[int, Packed]:
    heads = x.a.shape[2]
    blocks = ceil_div(runs.number * heads, THREADS)
    weights = x.weights.pack()
    return blocks, _LOGITS(
        a=x.a, b=x.b, weights=weights, runs=runs.pack(), heads=heads, blocks=blocks
    )
