"""The two launches of a kernel that passes over the state once; see kernels/recurrent/sweep.cuh."""

from typing import NamedTuple

from dragonrt.ops.recurrent import params
from dragonrt.ops.recurrent.configs import Finish, FusedChunk, Sweep
from dragonrt.ops.recurrent.steps import Steps
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import Packed
from dragonrt.runtime.sizes import ceil_div, round_up


class Arrays(NamedTuple):
    query: Layout
    value: Layout
    context: Layout
    state_in: Layout | None
    state_out: Layout | None


class Call(NamedTuple):
    blocks: int
    argument: Packed


def vectorized_states(x: Arrays) -> bool:
    """Whether their rows are dense, aligned quads."""
    return x.value.shape[3] % 4 == 0 and all(s.tileable for s in (x.state_in, x.state_out) if s)


def calls(steps: Steps, sweep: Sweep, x: Arrays) -> tuple[Call, Call]:
    """Of the sweep, and of the Finish that adds up its parts. The value has all H heads."""
    script, setting = steps.script, steps.setting
    (batch, heads, tokens, channels), columns = x.query.shape, x.value.shape[3]
    slabs, fused = ceil_div(columns, sweep.columns), isinstance(sweep, FusedChunk)
    resident = script.target.sm_count * sweep.resident
    run = round_up(ceil_div(channels, max(1, resident // (batch * heads * slabs))), sweep.step)
    # A shorter run would write more to `parts` than it reads of the state.
    run = max(run, 2 * sweep.step, round_up(2 * tokens, sweep.step))
    run = min(run, setting.longest_sum) if fused else run
    splits = ceil_div(channels, run)
    parts = script.scratch_rows(FLOAT32, splits, batch, heads, tokens, columns)
    dots = None
    if fused:
        dots = script.scratch(FLOAT32, splits * slabs, batch, heads, tokens, FusedChunk.tokens)
    first = params.SWEEP(
        query=x.query,
        value=x.value,
        state_in=x.state_in,
        state_out=x.state_out,
        parts=parts,
        dots=dots,
        decay=steps.decay,
        heads=heads,
        tokens=tokens,
        channels=channels,
        columns=columns,
        splits=splits,
        run=run,
    )
    second = params.FINISH(
        parts=parts,
        dots=dots,
        value=x.value,
        context=x.context,
        decay=steps.decay,
        splits=splits,
        dot_parts=splits * slabs,
        heads=heads,
        tokens=tokens,
        columns=columns,
        channels=channels,
    )
    finish_blocks = batch * heads * tokens * ceil_div(columns, Finish.columns)
    return Call(batch * heads * splits * slabs, first), Call(finish_blocks, second)
