"""The launch of kernels/gdn/pool/log_step.cuh."""

from dataclasses import dataclass

from dragonrt.ops.gdn.layer.problem import Problem
from dragonrt.ops.gdn.pool.logged import POOL, LogConfig, LoggedPool
from dragonrt.ops.gdn.slots import SLOTS, slots_in
from dragonrt.ops.gdn.stages.gates import WEIGHTS
from dragonrt.ops.params import ANY_FLOATS, any_floats
from dragonrt.reference.gdn_pool import LOG_TOKENS
from dragonrt.runtime.dtypes import FLOAT32, DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import F32, I32, Struct, View
from dragonrt.runtime.script import Script

_TOKEN_CLASSES = 1, 2, 4, 8  # a kernel for each serves the steps of up to so many tokens
MOST_PREFETCHED_BYTES = 16 << 20
_CALL = Struct(
    "gdn::log_step::Call",
    x=View(3),
    a=View(3),
    b=View(3),
    z=View(4),
    out=View(4),
    weight=View(2),
    bias=ANY_FLOATS,
    gamma=ANY_FLOATS,
    gates=WEIGHTS,
    pool=POOL,
    slots=SLOTS,
    tokens=I32,
    prefetches=I32,
    silu=I32,
    eps=F32,
)


@dataclass(frozen=True)
class LogStep(LogConfig):
    template = "gdn/pool/log_step"
    parameters = (_CALL,)
    derived = "in_flight", "resident"
    element: DType
    a: DType
    b: DType
    weight: DType
    taps: int
    tokens: int

    @property
    def in_flight(self) -> int:
        """The rows of the state that a thread loads at a time."""
        return 16 if self.state != FLOAT32 and self.rows % 64 == 0 else 8

    @property
    def resident(self) -> int:
        """The blocks that an SM should hold at a time, which limits their registers."""
        threads = {1: 640, 2: 640, 4: 384, 8: 256}[self.tokens] if self.taps <= 4 else 256
        return max(1, min(threads // self.threads, 8))

    @property
    def shared_bytes(self) -> int:
        return self.log_bytes + 4 * (self.tokens * (self.rows + 2 * LOG_TOKENS + 8) + 16)


def launch(
    script: Script, problem: Problem, pool: LoggedPool, slots: Layout | None, out: Layout
) -> None:
    x, options = problem.inputs, problem.options
    types = x.x.dtype, x.a.dtype, x.b.dtype, x.conv_weight.dtype
    configs = [LogStep(*pool.fields, *types, pool.format.taps, n) for n in _TOKEN_CLASSES]
    for config in configs:  # so that the first draft compiles nothing
        script.precompile(config)
    blocks = problem.batch * problem.heads if problem.tokens else 0
    state_bytes = pool.states.dtype.itemsize * problem.key_size * problem.value_size
    call = _CALL(
        x=x.x,
        a=x.a,
        b=x.b,
        z=x.z,
        out=out,
        weight=x.conv_weight,
        bias=any_floats(x.conv_bias),
        gamma=any_floats(x.gamma),
        gates=problem.logits.weights.pack(),
        pool=pool.pack(),
        slots=slots_in(pool.states, slots),
        tokens=problem.tokens,
        prefetches=blocks * state_bytes <= MOST_PREFETCHED_BYTES,
        silu=options.gate == "silu",
        eps=options.eps,
    )
    script.launch(next(y for y in configs if y.tokens >= problem.tokens), blocks, call)
