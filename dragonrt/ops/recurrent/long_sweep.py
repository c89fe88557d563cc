"""The two launches that take a long sequence on a state in registers.

See kernels/recurrent/long_sweep.cuh.
"""

from dragonrt.ops.matmul import choose
from dragonrt.ops.matmul.configs import Box
from dragonrt.ops.matmul.product import tensor_map
from dragonrt.ops.recurrent import params
from dragonrt.ops.recurrent.configs import LongFinish, LongSweep
from dragonrt.ops.recurrent.steps import Steps
from dragonrt.ops.recurrent.sweep import Arrays
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.sizes import ceil_div, round_up

# The scan takes hardly less time for a narrower value, so its work counts as at least these slabs.
_FEWEST_SLABS = 3


def serves(steps: Steps, x: Arrays) -> bool:
    """For a call that panels could take: whether TMA can load V, and the sweep beats the scan.

    A wave of blocks takes as long however few it has, while the scan's time follows its work. The
    two tie where the waves are about three quarters full.
    """
    (batch, heads, _, channels), columns = x.query.shape, x.value.shape[3]
    runs = batch * heads * ceil_div(channels, LongSweep.run)
    slabs = ceil_div(columns, LongSweep.columns)
    whole_waves = round_up(runs * slabs, steps.script.target.sm_count)
    pays = 4 * runs * max(slabs, _FEWEST_SLABS) >= 3 * whole_waves
    return pays and choose.tileable(x.value.batched())


def launch(steps: Steps, x: Arrays) -> None:
    (batch, heads, tokens, channels), columns = x.query.shape, x.value.shape[3]
    chunks, slabs = ceil_div(tokens, LongSweep.tokens), ceil_div(columns, LongSweep.columns)
    splits, value = ceil_div(channels, LongSweep.run), x.value.shaped(*x.context.shape)
    part = LongSweep.tokens * LongSweep.columns
    parts = steps.scratch(FLOAT32, batch, heads, chunks, slabs + 1, splits, part)
    both = {
        "parts": parts.view(parts.shape[:-1], parts.strides[:-1]),
        "value": value.transposed(),
        "decay": steps.decay,
        "heads": heads,
        "tokens": tokens,
        "columns": columns,
        "splits": splits,
    }
    query_map, value_map = (
        tensor_map(rows.with_axis(2), Box(64, LongSweep.tokens)) for rows in (x.query, value)
    )
    sweep = params.LONG_SWEEP(
        query_map=query_map,
        value_map=value_map,
        query=x.query,
        state_in=x.state_in and x.state_in.transposed(),
        state_out=x.state_out and x.state_out.transposed(),
        channels=channels,
        **both,
    )
    steps.script.launch(LongSweep(), batch * heads * splits * slabs, sweep)
    finish = params.LONG_FINISH(context=x.context.transposed(), **both)
    steps.script.launch(LongFinish(), batch * heads * chunks * slabs, finish)
