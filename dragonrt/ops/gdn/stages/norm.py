"""The launches of kernels/gdn/layer/norm_gate.cuh and norm_gate_backward.cuh."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.stages.runs import RUNS, Runs
from dragonrt.ops.gdn.stages.sums import Sum
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import FLOAT32, DType
from dragonrt.runtime.layout import Layout, Scalar
from dragonrt.runtime.params import F32, I32, POINTER, Packed, Struct, View
from dragonrt.runtime.script import PendingLaunch, Script
from dragonrt.runtime.sizes import ceil_div

MAX_ROW_SIZE = 1024  # a warp holds a row in registers
_WARPS = 8
_SHORTEST_BACKWARD_RUN = 8
_CONCURRENT_RUN = 16
_INPUTS = Struct(
    "gdn::norm_gate::Inputs",
    raw=View(4),
    z=View(4),
    gamma=View(1),
    runs=RUNS,
    heads=I32,
    eps=F32,
)
_CALL = Struct(
    "gdn::norm_gate::Call",
    inputs=_INPUTS,
    y=View(4),
    y16=View(4),
    raw_scales=POINTER,
    scale=F32,
    concurrent_blocks=I32,
)
_BACKWARD_CALL = Struct(
    "gdn::norm_gate_backward::Call",
    inputs=_INPUTS,
    grad_y=View(4),
    grad_raw=View(4),
    grad_z=View(4),
    partials=View(2),
    concurrent=I32,
)


class GatedNorm(NamedTuple):
    """The RMS norm and the gate that follow the delta rule."""

    z: Layout  # [B,T,H,size]
    gamma: Layout
    eps: Scalar | float
    silu: bool
    y16: Layout | None = None  # takes a float16 copy of the result

    def fields(self, raw: Layout, *others: Layout | None) -> tuple[Any, ...]:
        """Those of a NormConfig. `others` are the kernel's further arrays of tokens."""
        vectorized = all(x.holds_quads for x in (raw, self.z, *others) if x)
        return raw.dtype, self.z.dtype, self.gamma.dtype, raw.shape[3], self.silu, vectorized

    def pack(self, raw: Layout, runs: Runs) -> Packed:
        return _INPUTS(
            raw=raw,
            z=self.z,
            gamma=self.gamma,
            runs=runs.pack(),
            heads=raw.shape[2],
            eps=self.eps,
        )


@dataclass(frozen=True)
class NormConfig(PdlConfig):
    derived: ClassVar[tuple[str, ...]] = ("in_flight",)
    raw: DType
    element: DType
    gamma: DType
    size: int
    silu: bool
    vectorized: bool  # every array of tokens holds aligned quads

    @property
    def lane_quads(self) -> int:
        return ceil_div(self.size, 4 * 32)


@dataclass(frozen=True)
class NormGate(NormConfig):
    template = "gdn/layer/norm_gate"
    parameters = (_CALL,)
    output: DType
    half_copy: bool
    scaled_tokens: int

    @property
    def in_flight(self) -> int:
        return ceil_div(4 if self.vectorized else 2, self.lane_quads)


@dataclass(frozen=True)
class NormGateBackward(NormConfig):
    template = "gdn/layer/norm_gate_backward"
    parameters = (_BACKWARD_CALL,)
    derived = *NormConfig.derived, "resident"

    @property
    def in_flight(self) -> int:
        return ceil_div(4, self.lane_quads) if self.vectorized else 1

    @property
    def resident(self) -> int:
        """The blocks that an SM should hold at a time, which limits their registers."""
        if self.lane_quads > 2:
            return 1
        return 3 if self.lane_quads == 1 and FLOAT32 not in (self.raw, self.element) else 2

    @property
    def shared_bytes(self) -> int:
        return 4 * _WARPS * self.size


class RawScales(NamedTuple):
    """The factors that complete the float16 raw output of one sequence."""

    factors: Layout  # float32 [chunks,H,size/16]
    tokens: int  # of a chunk


def norm_gate(
    script: Script,
    raw: Layout,
    norm: GatedNorm,
    sequences: Sequences,
    y: Layout,
    scale: float = 1.0,
    scales: RawScales | None = None,
    ready_tokens: int = 0,
) -> None:
    """From `raw` times `scale` and `scales` to y. It skips tokens outside every sequence.

    The first `ready_tokens` of a single sequence do not wait for the previous launch.
    """
    factors, scaled_tokens = scales or (None, 0)
    fields: tuple[Any, ...] = (
        *norm.fields(raw, y, norm.y16),
        y.dtype,
        norm.y16 is not None,
        scaled_tokens,
    )
    config = NormGate(*fields)
    # On a few SMs its instructions are the limit, and longer runs have fewer for each token.
    runs = Runs(sequences, _CONCURRENT_RUN if ready_tokens else config.in_flight)
    call = _CALL(
        inputs=norm.pack(raw, runs),
        y=y,
        y16=norm.y16,
        raw_scales=factors,
        scale=scale,
        concurrent_blocks=ready_tokens // runs.length * raw.shape[2] // _WARPS,
    )
    script.launch(config, ceil_div(runs.number * raw.shape[2], _WARPS), call)


class Gradients(NamedTuple):
    raw: Layout
    z: Layout
    gamma: Layout


def norm_gate_backward(
    script: Script,
    raw: Layout,
    norm: GatedNorm,
    sequences: Sequences,
    grad_y: Layout,
    found: Gradients,
) -> tuple[PendingLaunch, Sum]:
    """`grad_y` has the type of `raw`.

    The caller adds the launch, and leaves the sum for gamma's gradient to `sum_partials`.
    """
    config = NormGateBackward(*norm.fields(raw, grad_y, found.raw, found.z))
    batch, tokens, heads, size = raw.shape
    # All blocks run at once, and for equally long.
    warps = script.target.sm_count * config.resident * _WARPS
    most_runs = max(1, warps // max(1, batch * heads))
    runs = Runs(sequences, max(_SHORTEST_BACKWARD_RUN, ceil_div(tokens, most_runs)))
    blocks = ceil_div(runs.number * heads, _WARPS)
    partials = script.scratch(FLOAT32, blocks, size)

    def add_to(inner: Script, concurrent: bool) -> None:
        call = _BACKWARD_CALL(
            inputs=norm.pack(raw, runs),
            grad_y=grad_y,
            grad_raw=found.raw,
            grad_z=found.z,
            partials=partials,
            concurrent=concurrent,
        )
        inner.launch(config, blocks, call)

    return add_to, Sum(partials.with_axis(1), found.gamma)
