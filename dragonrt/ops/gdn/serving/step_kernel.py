"""The launch of kernels/gdn/step.cuh."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from dragonrt.ops.gdn.problem import Problem
from dragonrt.ops.gdn.slots import SLOTS, early_blocks, slots_in
from dragonrt.ops.gdn.stages.gates import WEIGHTS, Weights
from dragonrt.ops.params import ANY_FLOATS, any_floats
from dragonrt.runtime.config import Parameters
from dragonrt.runtime.dtypes import FLOAT32, DType
from dragonrt.runtime.layout import ALIGNMENT, Layout
from dragonrt.runtime.params import F32, I32, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div, round_up


def _call(gate_rank: int) -> Struct:
    return Struct(
        "gdn::step::Call",
        q=View(4),
        k=View(4),
        v=View(4),
        z=View(4),
        g=View(gate_rank),
        beta=View(3),
        out=View(4),
        pool=View(4),
        raw=View(4),
        slots=SLOTS,
        write_slots=SLOTS,
        logits=WEIGHTS,
        gamma=ANY_FLOATS,
        tokens=I32,
        key_heads=I32,
        value_heads=I32,
        cyclic_heads=I32,
        writes_every_token=I32,
        early_blocks=I32,
        first_late_block=I32,
        lookahead=I32,
        scale=F32,
        eps=F32,
    )


_CALLS = _call(3), _call(4)  # by whether the decay is by channel
_LOOKAHEAD_BYTES = 3 * 2**19  # of states; further ahead, stores begin to evict them from L2


class Arguments(NamedTuple):
    q: Layout
    k: Layout
    v: Layout
    g: Layout
    beta: Layout
    state: Layout
    slots: Layout | None
    write_slots: Layout | None
    a_log: Layout | None
    dt_bias: Layout | None
    z: Layout | None
    gamma: Layout | None
    out: Layout


class Options(NamedTuple):
    gate: str = "silu"
    head_map: str = "grouped"
    state_layout: str = "kv"
    normalize_qk: bool = False
    # These two are not Scalars, since decoding has no time to check numbers in every call.
    eps: float = 1e-6
    scale: float | None = None


@dataclass(frozen=True)
class Step(Problem):
    template = "gdn/step"
    pdl = True
    derived = "column_threads", "column_quads", "paired_quads", "resident"
    raw_floats: ClassVar[int] = 2048  # of outputs that can wait in shared memory for their norm
    state: DType
    keys_dense: bool  # the pool's key axis has the smaller stride
    vectorized_pool: bool  # its dense axis holds aligned quads
    vectorized_keys: bool  # the same for q and k
    vector_lines: bool  # the pool's dense axis holds aligned vectors of 16 bytes
    converts_pairs: bool  # the card rounds two floats at once, which paired quads need to fit
    logits: bool  # it computes g and beta
    gated: bool  # it applies the norm and the output gate
    silu: bool

    @property
    def parameters(self) -> Parameters:
        return (_CALLS[self.by_channel],)

    @property
    def _lean(self) -> bool:
        """Whether its keys and its addresses take few registers."""
        return self.key_size <= 128 and self.vectorized_pool and self.vectorized_keys

    @property
    def column_quads(self) -> int:
        """At most 64 registers of state a thread."""
        return 2 if self._lean else 1

    @property
    def paired_quads(self) -> bool:
        narrow_rows = self.state.itemsize == 2 and not self.keys_dense and self.converts_pairs
        return narrow_rows and self.vector_lines and self.column_quads == 2

    @property
    def column_threads(self) -> int:
        return 16 if self.gated and self.value_size > 32 * self.column_quads else 8

    @property
    def block_columns(self) -> int:
        return self.value_size if self.gated else 4 * self.column_quads * self.column_threads

    @property
    def threads(self) -> int:
        return 16 * self.column_threads

    @property
    def resident(self) -> int:
        """The blocks that an SM should hold at a time."""
        return (512 if self._lean and not (self.by_channel and self.gated) else 256) // self.threads

    @property
    def shared_bytes(self) -> int:
        quads = self.column_quads * self.column_threads
        decays = round_up(self.key_size, 64) if self.by_channel else 4
        return 16 * (33 * quads + 16) + 4 * decays + (4 * self.raw_floats if self.gated else 16)


def launch(script: Script, x: Arguments, options: Options, gates: Weights) -> None:
    (batch, tokens, key_heads, key_size), (heads, value_size) = x.q.shape, x.v.shape[2:]
    pool = x.state.transposed() if options.state_layout == "vk" else x.state
    by_key, by_value = map(abs, pool.strides[2:])
    keys_dense, gated = key_size > 1 and by_key < by_value, x.z is not None
    lines = pool.transposed() if keys_dense else pool
    config = Step(
        *(
            x.q.dtype,
            x.g.dtype,
            x.beta.dtype,
            x.q.dtype,
            key_size,
            value_size,
            options.normalize_qk,
            len(x.g.shape) == 4,
            False,
        ),
        state=pool.dtype,
        keys_dense=keys_dense,
        vectorized_pool=lines.holds_quads,
        vectorized_keys=x.q.holds_quads and x.k.holds_quads,
        vector_lines=lines.tileable and lines.shape[3] * lines.dtype.itemsize % ALIGNMENT == 0,
        converts_pairs=script.target.arch.features["mma"],
        logits=gates.a_log is not None,
        gated=gated,
        silu=gated and options.gate == "silu",
    )
    raw_fits = not gated or tokens * round_up(value_size, 4) <= config.raw_floats
    write_rank = len(x.write_slots.shape) if x.write_slots else 0
    idle = tokens == 0 and write_rank != 1  # otherwise even no tokens copy a state to its new slot
    blocks = 0 if idle else batch * heads * ceil_div(value_size, config.block_columns)
    early = early_blocks(script.target) if x.slots else blocks
    if blocks > 2 * early and pool.dtype == FLOAT32:
        early = 0  # the previous kernel then still needs all of the bandwidth
    contiguous = lines.strides[2] == lines.shape[3] * pool.dtype.itemsize
    resident_blocks = config.resident * script.target.sm_count
    prefetches = config.vector_lines and contiguous
    block_bytes = key_size * min(config.block_columns, value_size) * pool.dtype.itemsize
    call = _CALLS[config.by_channel](
        q=x.q,
        k=x.k,
        v=x.v,
        z=x.z,
        g=x.g,
        beta=x.beta,
        out=x.out,
        pool=pool,
        raw=None if raw_fits else script.scratch_rows(FLOAT32, *x.v.shape),
        slots=slots_in(pool, x.slots),
        write_slots=slots_in(pool, x.write_slots),
        logits=gates.pack(),
        gamma=any_floats(x.gamma),
        tokens=tokens,
        key_heads=key_heads,
        value_heads=heads,
        cyclic_heads=options.head_map == "cyclic",
        writes_every_token=write_rank == 2,
        early_blocks=early if prefetches else 0,
        first_late_block=max(early, resident_blocks) if prefetches else blocks,
        lookahead=_LOOKAHEAD_BYTES // max(block_bytes, 1),
        scale=key_size**-0.5 if options.scale is None else float(options.scale),
        eps=float(options.eps),
    )
    script.launch(config, blocks, call)
