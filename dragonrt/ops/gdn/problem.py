"""A delta-rule problem as every design is given it."""

from dataclasses import dataclass
from typing import NamedTuple

from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.runtime.config import KernelConfig, Parameters
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import Layout, Scalar
from dragonrt.runtime.params import F32, I32, POINTER, Packed, Struct, View

MAX_HEAD_SIZE = 256


def _call(gate_rank: int) -> Struct:
    return Struct(
        "gdn::Call",
        q=View(4),
        k=View(4),
        v=View(4),
        g=View(gate_rank),
        beta=View(3),
        out=View(4),
        state_in=View(4),
        state_out=View(4),
        offsets=POINTER,
        tokens=I32,
        key_heads=I32,
        value_heads=I32,
        cyclic_heads=I32,
        scale=F32,
        routes=POINTER,
    )


CALL, CALL_BY_CHANNEL = _call(3), _call(4)


@dataclass(frozen=True)
class Problem(KernelConfig):
    """What every algorithm is compiled for. Lengths and head counts are not among it."""

    element: DType
    gate: DType
    beta: DType
    output: DType
    key_size: int
    value_size: int
    normalize: bool
    by_channel: bool  # g has an entry for each key channel
    routed: bool

    @property
    def parameters(self) -> Parameters:
        return (CALL_BY_CHANNEL if self.by_channel else CALL,)


class Rule(NamedTuple):
    """The arrays of one pass of the delta rule. The states are [N,Hv,K,V], with any strides."""

    q: Layout
    k: Layout
    v: Layout
    g: Layout
    beta: Layout
    out: Layout
    state_in: Layout | None
    state_out: Layout | None
    sequences: Sequences
    scale: Scalar | float
    normalize: bool
    cyclic: bool
    # Given these, one sequence's float16 `out` is left scaled; see kernels/gdn/layer/norm_gate.cuh.
    out_scales: Layout | None = None
    # Given these, the states give only their strides; see kernels/gdn/pool/route.cuh.
    routes: Layout | None = None

    @property
    def problem(self) -> tuple[DType, DType, DType, DType, int, int, bool, bool, bool]:
        """The fields of a Problem."""
        q, _, v, g, beta, out = self[:6]
        types = q.dtype, g.dtype, beta.dtype, out.dtype
        flags = self.normalize, self.by_channel, self.routes is not None
        return *types, q.shape[3], v.shape[3], *flags

    @property
    def by_channel(self) -> bool:
        return len(self.g.shape) == 4

    @property
    def heads(self) -> int:
        """The value heads of all sequences."""
        return self.sequences.number * self.v.shape[2]

    def call(self) -> Packed:
        return (CALL_BY_CHANNEL if self.by_channel else CALL)(
            q=self.q,
            k=self.k,
            v=self.v,
            g=self.g,
            beta=self.beta,
            out=self.out,
            state_in=self.state_in,
            state_out=self.state_out,
            offsets=self.sequences.offsets,
            tokens=self.sequences.tokens,
            key_heads=self.q.shape[2],
            value_heads=self.v.shape[2],
            cyclic_heads=self.cyclic,
            scale=self.scale,
            routes=self.routes,
        )
