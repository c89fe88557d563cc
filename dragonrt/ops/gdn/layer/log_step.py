"""The launch of kernels/gdn/pool/log_step.cuh."""

from dataclasses import dataclass, replace

from dragonrt.ops.gdn.layer.problem import Problem
from dragonrt.ops.gdn.pool.logged import BAND_ROWS, LogConfig, LoggedPool
from dragonrt.ops.gdn.slots import SLOTS, early_blocks, slots_in
from dragonrt.ops.gdn.stages.gates import WEIGHTS
from dragonrt.ops.params import ANY_FLOATS, any_floats
from dragonrt.reference.gdn_pool import LOG_TOKENS
from dragonrt.runtime.arch import HOPPER, Arch
from dragonrt.runtime.config import Parameters
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import F32, I32, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import round_up

_TOKEN_CLASSES = 1, 2, 4, 8  # a kernel for each serves the steps of up to so many tokens
_RESERVED_SHARED_BYTES = 1024  # by the card, for each block


def _call(gate_rank: int) -> Struct:
    return Struct(
        "gdn::log_step::Call",
        x=View(3),
        a=View(gate_rank),
        b=View(3),
        z=View(4),
        out=View(4),
        weight=View(2),
        bias=ANY_FLOATS,
        gamma=ANY_FLOATS,
        gates=WEIGHTS,
        pool=View(1),
        slots=SLOTS,
        tokens=I32,
        early_blocks=I32,
        silu=I32,
        eps=F32,
    )


_CALLS = _call(3), _call(4)  # by whether the decay is by channel


@dataclass(frozen=True)
class LogStep(LogConfig):
    template = "gdn/pool/log_step"
    element: DType
    a: DType
    b: DType
    weight: DType
    tokens: int
    resident: int = 1  # the blocks that an SM should hold at a time, which limits their registers
    stages: int = 0  # the bands of the state that are copied ahead

    @property
    def parameters(self) -> Parameters:
        return (_CALLS[self.by_channel],)

    @property
    def shared_bytes(self) -> int:
        by_token = 2 * self.key_bytes + 4 * (2 * LOG_TOKENS + 8)
        rest = (2 + self.tokens) * self.rows if self.by_channel else self.tokens * self.threads
        floats = 3 * 8 + rest
        fixed = round_up(LOG_TOKENS * self.key_bytes + self.tokens * by_token + 4 * floats, 128)
        return fixed + self.stages * BAND_ROWS * self.threads * self.state.itemsize

    def fitted_to(self, arch: Arch) -> "LogStep":
        """With as many stages as leave room for the resident blocks. Copies overlap from 8.0 on."""
        resident = max(1, min(self._resident_threads(arch) // self.threads, 8))
        room = arch.shared_bytes // resident - _RESERVED_SHARED_BYTES
        most = self.rows // BAND_ROWS if arch.features["mma"] else 0
        configs = [replace(self, resident=resident, stages=n) for n in range(most, -1, -1)]
        return next((config for config in configs if config.shared_bytes <= room), configs[-1])

    def _resident_threads(self, arch: Arch) -> int:
        """The most that spill no registers."""
        if self.tokens > 4 or self.taps > 4:
            return 256
        if self.by_channel or (self.tokens == 4 and self.state != FLOAT32):
            return 384
        return 640 if (self.tokens, self.state, arch.number) == (1, BFLOAT16, HOPPER) else 512


def launch(
    script: Script, problem: Problem, pool: LoggedPool, slots: Layout | None, out: Layout
) -> None:
    x, options, target = problem.inputs, problem.options, script.target
    types = x.x.dtype, x.a.dtype, x.b.dtype, x.conv_weight.dtype
    configs = [LogStep(*pool.fields, *types, n).fitted_to(target.arch) for n in _TOKEN_CLASSES]
    script.precompile(*configs)  # so that the first draft compiles nothing
    config = next(y for y in configs if y.tokens >= problem.tokens)
    call = _CALLS[config.by_channel](
        x=x.x,
        a=x.a,
        b=x.b,
        z=x.z,
        out=out,
        weight=x.conv_weight,
        bias=any_floats(x.conv_bias),
        gamma=any_floats(x.gamma),
        gates=problem.logits.weights.pack(),
        pool=pool.records,
        slots=slots_in(pool.states, slots),
        tokens=problem.tokens,
        early_blocks=early_blocks(target),
        silu=options.gate == "silu",
        eps=options.eps,
    )
    script.launch(config, problem.batch * problem.heads if problem.tokens else 0, call)
