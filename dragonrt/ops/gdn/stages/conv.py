"""The launch of kernels/gdn/layer/conv.cuh, and what its backward pass shares with it."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.slots import SLOTS, slots_in
from dragonrt.ops.gdn.stages import gates
from dragonrt.ops.gdn.stages.runs import SEQUENCES, pack_sequences
from dragonrt.ops.params import ANY_FLOATS, any_floats
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import Layout, Scalar
from dragonrt.runtime.params import F32, I32, Packed, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

INPUTS = Struct(
    "gdn::conv::Inputs",
    x=View(3),
    weight=View(2),
    bias=ANY_FLOATS,
    history=View(3),
    sequences=SEQUENCES,
    channels=I32,
    normalized_rows=I32,
    blocks_across=I32,
    eps=F32,
)
_CALL = Struct(
    "gdn::conv::Call",
    inputs=INPUTS,
    out=View(3),
    new_history=View(3),
    slots=SLOTS,
    write_slots=SLOTS,
    gates=gates.FORWARD,
    first_run=I32,
    runs=I32,
    writes_every_token=I32,
    concurrent=I32,
)


def _row_lanes(row_size: int) -> int:
    return min(32, 1 << (ceil_div(row_size, 4) - 1).bit_length())


@dataclass(frozen=True)
class ConvConfig(PdlConfig):
    """What each of the convolution's kernels is compiled for."""

    derived: ClassVar[tuple[str, ...]] = ("row_lanes",)
    threads = gates.THREADS
    element: DType
    weight: DType
    history: DType
    taps: int
    row_size: int
    bias: bool
    silu: bool
    vectorized: bool  # every array of tokens holds aligned quads
    dense_weight: bool  # and so does the weight, taken as one row
    dense_history: bool  # and each slot of a history

    @property
    def row_lanes(self) -> int:
        return _row_lanes(self.row_size)

    @property
    def lane_quads(self) -> int:
        return ceil_div(self.row_size, 4 * self.row_lanes)


class Convolution(NamedTuple):
    """The inputs of either pass."""

    x: Layout  # [B,T,C]
    weight: Layout
    bias: Layout | None
    history: Layout | None  # [N,C,W-1], or a pool
    sequences: Sequences
    row_size: int = 128
    normalized_rows: int = 0
    eps: Scalar | float = 0.0
    silu: bool = True

    @property
    def blocks_across(self) -> int:
        rows = ceil_div(self.x.shape[2], self.row_size)
        return ceil_div(rows * _row_lanes(self.row_size), gates.THREADS)

    def of_channels(self, first: int, count: int) -> "Convolution":
        return self._replace(
            x=self.x.sliced(2, first, count),
            weight=self.weight.sliced(0, first, count),
            bias=self.bias and self.bias.sliced(0, first, count),
            history=self.history and self.history.sliced(1, first, count),
        )

    def fields(self, *others: Layout, new_history: Layout | None = None) -> tuple[Any, ...]:
        """Those of a ConvConfig. `others` are the kernel's further arrays of tokens."""
        x, weight, bias, history = self[:4]
        vectorized = self.row_size % 4 == 0 and all(y.holds_quads for y in (x, *others))
        dense = vectorized and all(map(_dense, filter(None, {history, new_history})))
        types = x.dtype, weight.dtype, (history or x).dtype
        flags = (
            bias is not None,
            self.silu,
            vectorized,
            vectorized and _dense(weight.batched()),
            dense,
        )
        return *types, weight.shape[1], self.row_size, *flags

    def pack(self) -> Packed:
        return INPUTS(
            x=self.x,
            weight=self.weight,
            bias=any_floats(self.bias),
            history=self.history,
            sequences=pack_sequences(self.sequences),
            channels=self.x.shape[2],
            normalized_rows=self.normalized_rows,
            blocks_across=self.blocks_across,
            eps=self.eps,
        )


@dataclass(frozen=True)
class Conv(ConvConfig):
    template = "gdn/layer/conv"
    parameters = (_CALL,)
    derived = *ConvConfig.derived, "run_tokens", "in_flight"
    run_tokens: ClassVar[int] = 32
    new_history: DType
    a: DType | None  # None where it computes no gates
    b: DType | None

    @property
    def in_flight(self) -> int:
        return 8 // self.lane_quads


def conv(
    script: Script,
    x: Convolution,
    out: Layout,
    new_history: Layout | None,
    slots: Layout | None = None,
    write_slots: Layout | None = None,
    gate_blocks: gates.Blocks = gates.Blocks(),  # noqa: B008
    tokens: range | None = None,
) -> None:
    """`new_history` may be the old one. The slots are those of `gdn_conv`.

    Sequences that are not packed may be taken in parts, by ranges of `tokens` that start at whole
    runs. The first part also gives the gates and the history. A later one runs beside the previous
    launch.
    """
    fields, sequences = x.fields(out, new_history=new_history), x.sequences
    config = Conv(*fields, (new_history or x.x).dtype, *gate_blocks.types)  # type: ignore[call-arg]
    # Even a sequence without tokens passes its history on.
    first, runs = 0, max(1, ceil_div(sequences.tokens, config.run_tokens))
    all_runs = max(sequences.number, sequences.chunks(config.run_tokens))
    if tokens:
        first, runs = tokens.start // config.run_tokens, ceil_div(len(tokens), config.run_tokens)
        all_runs = sequences.number * runs
    if first:
        gate_blocks = gates.Blocks()
    call = _CALL(
        inputs=x.pack(),
        out=out,
        new_history=new_history,
        slots=new_history and slots_in(new_history, slots),
        write_slots=new_history and slots_in(new_history, write_slots),
        gates=gate_blocks.call,
        first_run=first,
        runs=runs,
        concurrent=first > 0,
        writes_every_token=write_slots is not None and len(write_slots.shape) == 2,
    )
    script.launch(config, gate_blocks.number + all_runs * x.blocks_across, call)


class ConvLaunch(NamedTuple):
    """The arguments of `conv`, for a launch that is added later."""

    x: Convolution
    out: Layout
    new_history: Layout | None
    gate_blocks: gates.Blocks = gates.Blocks()

    def add_to(self, script: Script, tokens: range | None = None) -> None:
        conv(script, *self[:3], gate_blocks=self.gate_blocks, tokens=tokens)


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
