"""`dragonrt.gdn_conv`: from the layer's first projection to its q, k and v."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.problem import MAX_HEAD_SIZE
from dragonrt.ops.gdn.serving import pool
from dragonrt.reference import gdn_serving as reference
from dragonrt.runtime import checks
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import Array, Layout, Scalar, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.params import F32, I32, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div
from dragonrt.runtime.streams import Stream

_MAX_CHANNELS = 2**30
_CALL = Struct(
    "gdn::conv::Call",
    x=View(3),
    out=View(3),
    weight=View(2),
    history=View(3),
    slots=pool.SLOTS,
    tokens=I32,
    channels=I32,
    normalized_rows=I32,
    run=I32,
    runs=I32,
    blocks_across=I32,
    eps=F32,
)


def gdn_conv(
    x: Array,
    weight: Array,
    history: Array,
    *,
    key_heads: int,
    head_size: int,
    eps: float = 1e-5,
    slots: Array = None,
    out: Array = None,
    stream: Stream = None,
) -> Array:
    """A causal convolution of each channel, SiLU, then the L2 norm of q and k; shaped like x.

    Args:
        x: [T,C], or [B,T,C] for a batch.
        weight: [C,W], W up to 16; the last tap is on the current token.
        history: [C,W-1], the inputs before x, oldest first, updated in place. For a batch, a
            pool [P,C,W-1].
        key_heads, head_size: each of the first 2 key_heads rows of head_size channels is
            multiplied by rsqrt(sum of squares + eps).
        slots: [B], as in `gated_delta_rule_step`.
        out: an array to write to.
        stream: CuPy's current stream by default. The call only enqueues.
    """
    key_heads = checks.integer("key_heads", key_heads, 0, _MAX_CHANNELS)
    head_size = checks.integer("head_size", head_size, 1, MAX_HEAD_SIZE)
    return CONV.run((x, weight, history, slots, eps, out), (key_heads, head_size), stream)[0]


@dataclass(frozen=True)
class Conv(PdlConfig):
    template = "gdn/conv"
    parameters = (_CALL,)
    derived = ("row_lanes",)
    threads = 128
    most_taps: ClassVar[int] = 16
    run_tokens: ClassVar[int] = 32
    element: DType
    weight: DType
    history: DType
    taps: int
    head_size: int
    vectorized: bool  # x and the output hold aligned quads
    dense_history: bool  # and so does each slot of the history, taken as one row

    @property
    def row_lanes(self) -> int:
        return min(32, 1 << (ceil_div(self.head_size, 4) - 1).bit_length())


class Arguments(NamedTuple):
    x: Layout
    weight: Layout
    history: Layout
    slots: Layout | None
    eps: Scalar
    out: Layout


class Options(NamedTuple):
    key_heads: int
    head_size: int


class _Conv(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)
    updates = ("history",)
    number_checks = {"eps": validate.epsilon}

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        return [Result("B,T,C" if len(x.x.shape) == 3 else "T,C", x.x.shape, x.x.dtype)]

    def check(self, x: Arguments, options: Options) -> None:
        for array in (x.x, x.weight, x.history):
            checks.floating(array)
        if len(x.x.shape) not in (2, 3):
            raise ValueError(f"x: expected shape [T,C] or [B,T,C], got {list(x.x.shape)}")
        (*batch, tokens, channels), taps = x.x.shape, checks.rank(x.weight, "C,W")[1]
        validate.token_count("x", tokens)
        normalized = 2 * options.key_heads * options.head_size
        if not normalized <= channels <= _MAX_CHANNELS:
            raise ValueError(
                f"x: expected from 2 * key_heads * head_size = {normalized} to "
                f"{_MAX_CHANNELS} channels, got {channels}"
            )
        checks.shape(x.weight, "C,W", (channels, taps))
        if not 1 <= taps <= Conv.most_taps:
            raise ValueError(f"weight: expected from 1 to {Conv.most_taps} taps, got {taps}")
        if batch:
            size = checks.rank(x.history, "P,C,W-1")[0]
            checks.shape(x.history, "P,C,W-1", (size, channels, taps - 1))
            pool.check_slots(x.history, x.slots, batch[0])
        else:
            checks.shape(x.history, "C,W-1", (channels, taps - 1))
            if x.slots:
                raise ValueError("slots: expected None for one sequence, x [T,C], got an array")

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        rows, out, history = (y.ranked(3) for y in (x.x, x.out, x.history))
        (batch, tokens, channels), size = rows.shape, options.head_size
        vectorized = size % 4 == 0 and rows.holds_quads and out.holds_quads
        types = rows.dtype, x.weight.dtype, history.dtype
        config = Conv(*types, x.weight.shape[1], size, vectorized, vectorized and _dense(history))
        runs = ceil_div(tokens, config.run_tokens)
        across = ceil_div(ceil_div(channels, size) * config.row_lanes, config.threads)
        call = _CALL(
            x=rows,
            out=out,
            weight=x.weight,
            history=history,
            slots=pool.slots_in(history, x.slots),
            tokens=tokens,
            channels=channels,
            normalized_rows=2 * options.key_heads,
            run=config.run_tokens,
            runs=runs,
            blocks_across=across,
            eps=x.eps,
        )
        script.launch(config, batch * runs * across, call)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        rows, history = (x.x, x.history) if x.x.ndim == 3 else (x.x[None], x.history[None])
        dtype = working_type(rows)
        return [reference.conv(rows, x.weight, history, *options, x.eps, x.slots, dtype)]


def _dense(history: Layout) -> bool:
    """Whether each slot is one row of aligned quads."""
    (size, channels, length), itemsize = history.shape, history.dtype.itemsize
    by_slot, by_channel, by_token = history.strides
    joined = history.view((size, channels * length), (by_slot, itemsize))
    return (
        by_channel == length * itemsize
        and (length < 2 or by_token == itemsize)
        and joined.holds_quads
    )


CONV = _Conv()
