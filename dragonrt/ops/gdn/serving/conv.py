"""`dragonrt.gdn_conv`: from the layer's first projection to its q, k and v."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.problem import MAX_HEAD_SIZE
from dragonrt.ops.gdn.sequences import find_sequences
from dragonrt.ops.gdn.slots import check_slots, check_write_slots
from dragonrt.ops.gdn.stages.conv import Convolution, conv
from dragonrt.reference import gdn_serving as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.layout import Array, Layout, Scalar, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream


def gdn_conv(
    x: Array,
    weight: Array,
    history: Array,
    *,
    key_heads: int,
    head_size: int,
    eps: float = 1e-5,
    bias: Array = None,
    cu_seqlens: Array = None,
    slots: Array = None,
    write_slots: Array = None,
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
        bias: [C], added before the SiLU.
        cu_seqlens: [N+1], as in `gated_delta_rule`. Each sequence then takes a batch row's place,
            with a history of its own.
        slots, write_slots: [B], and [B] or [B,T], as in `gated_delta_rule_step`.
        out: an array to write to.
        stream: CuPy's current stream by default. The call only enqueues.
    """
    key_heads = checks.integer("key_heads", key_heads, 0, validate.MAX_CHANNELS)
    head_size = checks.integer("head_size", head_size, 1, MAX_HEAD_SIZE)
    offsets = None if cu_seqlens is None else validate.index_array("cu_seqlens", cu_seqlens)
    arguments = x, weight, history, bias, offsets, slots, write_slots, eps, out
    return CONV.run(arguments, (key_heads, head_size), stream)[0]


class Arguments(NamedTuple):
    x: Layout
    weight: Layout
    history: Layout
    bias: Layout | None
    cu_seqlens: Layout | None
    slots: Layout | None
    write_slots: Layout | None
    eps: Scalar
    out: Layout


class Options(NamedTuple):
    key_heads: int
    head_size: int


class _Conv(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)
    updates = ("history",)
    uploads = ("cu_seqlens",)
    number_checks = {"eps": validate.epsilon}

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        return [Result("B,T,C" if len(x.x.shape) == 3 else "T,C", x.x.shape, x.x.dtype)]

    def check(self, x: Arguments, options: Options) -> None:
        if len(x.x.shape) not in (2, 3):
            raise ValueError(f"x: expected shape [T,C] or [B,T,C], got {list(x.x.shape)}")
        *batch, tokens, channels = x.x.shape
        validate.token_count("x", tokens)
        if channels < (normalized := 2 * options.key_heads * options.head_size):
            raise ValueError(
                f"x: expected at least 2 * key_heads * head_size = {normalized} channels, "
                f"got {channels}"
            )
        validate.convolution(x.x, x.weight, x.bias)
        length = x.weight.shape[1] - 1
        if not batch:
            validate.floats(x.history, "C,W-1", channels, length)
            for y in filter(None, (x.cu_seqlens, x.slots, x.write_slots)):
                raise ValueError(f"{y.name}: expected None for one sequence, x [T,C], got an array")
            return
        count = validate.sequence_count(x.x, x.cu_seqlens)
        if x.cu_seqlens:
            validate.offsets(x.cu_seqlens, x.x)
        size = checks.rank(x.history, "P,C,W-1")[0]
        validate.floats(x.history, "P,C,W-1", size, channels, length)
        check_slots(x.history, x.slots, count)
        if x.write_slots:
            check_write_slots(x.write_slots, count, x.x.shape[:2])

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        return validate.host_offsets(indices, checks.rank(x.x, "B,T,C")[1])

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        rows, out, history = (y.ranked(3) for y in (x.x, x.out, x.history))
        sequences = find_sequences(script, x.cu_seqlens, out)
        norm = options.head_size, 2 * options.key_heads, x.eps
        inputs = Convolution(rows, x.weight, x.bias, history, sequences, *norm)
        conv(script, inputs, out, history, x.slots, x.write_slots)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        rows, history = (x.x, x.history) if x.x.ndim == 3 else (x.x[None], x.history[None])
        given = {name: getattr(x, name) for name in Arguments._fields[3:-1]}
        dtype = working_type(rows)
        return [reference.conv(rows, x.weight, history, *options, **given, dtype=dtype)]


CONV = _Conv()
