"""The launches of `recurrent_attention`: all chunks at once, or one after another."""

import functools

from dragonrt.ops.recurrent.chunking import (
    FROM_START,
    chunk_length,
    chunks,
    first_tokens,
    to_end,
    token_shifts,
)
from dragonrt.ops.recurrent.configs import Finish, FusedChunk, OneToken, Sweep
from dragonrt.ops.recurrent.panels import Panel, Panels
from dragonrt.ops.recurrent.steps import Setting, Steps
from dragonrt.ops.recurrent.sweep import Arrays, launch_sweep, whole_states
from dragonrt.ops.script import Ref
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32


def script(setting: Setting, x: Arrays) -> Steps:
    """A state that is carried in place is one Ref, given twice."""
    (batch, heads, tokens, channels), columns = x.query.shape, x.value.shape[3]
    steps = Steps(setting)
    if batch == 0:
        return steps
    sweep = _sweep_kernel(setting, x)
    if not sweep and (panels := Panels(x.query, columns)).serve(setting):
        return _all_chunks_at_once(steps, panels, x)
    length = FusedChunk.tokens if sweep else chunk_length(tokens, channels, columns)
    carried = x.state_out
    if carried is None and tokens > length:
        carried = steps.scratch(FLOAT32, batch, heads, channels, columns)

    @functools.cache
    def chunk(size: int, before: Ref | None, after: Ref | None) -> Steps:
        rows = (first_tokens(array, size, heads) for array in x[:3])
        like = chunk(length, before, after) if size < length < tokens else None
        return _chunk(Steps(setting, steps, like), sweep, Arrays._make((*rows, before, after)))

    for start, size in chunks(tokens, length):
        before = carried if start else x.state_in
        after = carried if start + size < tokens else x.state_out
        steps.include(chunk(size, before, after), token_shifts(start, *x[:3]))
    return steps


def _all_chunks_at_once(steps: Steps, panels: Panels, x: Arrays) -> Steps:
    (batch, heads, _, channels), columns = x.query.shape, x.value.shape[3]
    kept = steps.scratch(BFLOAT16, panels.chunks, batch, heads, channels, columns)
    scan = Steps(steps.setting, steps)
    weighed = scan.scratch(BFLOAT16, *x.context.shape)
    panels.weigh(scan, x.value, weighed, to_end)
    scan.scan((x.state_in, x.state_out), x.query, weighed, kept, panels.length)
    steps.include(scan, {})

    def read(inner: Steps, panel: Panel) -> None:
        rows = (panel.rows(array, heads) for array in x[:3])
        _chunk(inner, None, Arrays._make((*rows, panel.states(kept), None)))

    panels.each(steps, read)
    return steps


def _sweep_kernel(setting: Setting, x: Arrays) -> Sweep | None:
    """The kernel that passes over the state once, if one can serve and pays."""
    (*_, tokens, channels), columns = x.query.shape, x.value.shape[3]
    whole, stateful = whole_states(x), bool(x.state_in or x.state_out)
    if tokens == 1:
        return OneToken(setting.element, whole)
    aligned = whole and channels % 8 == 0 and x.query.layout.tileable and x.value.layout.tileable
    if not (aligned and setting.target.arch.features["wgmma"]) or tokens == 0:
        return None
    short = tokens <= FusedChunk.tokens
    # bfloat16 is cheap enough to multiply that longer chunks, with fewer passes, win.
    if setting.element == BFLOAT16:
        pays = short and stateful
    else:
        pays = short or stateful or tokens >= 2 * columns
    return FusedChunk(setting.element, setting.limbs) if pays else None


def _chunk(steps: Steps, sweep: Sweep | None, x: Arrays) -> Steps:
    tokens = x.query.shape[2]
    if sweep:
        launch_sweep(steps, steps.setting, (sweep, Finish(sweep.element)), x)
        return steps
    if tokens:
        (weights,) = steps.mask(x.query)
        with steps.summed(x.context, wide=bool(x.state_in)) as context:
            if x.state_in:
                recalled = steps.parts(x.query, steps.operand(x.state_in).transposed())
                steps.weigh(recalled, context, FROM_START)
            steps.multiply(weights, x.value.transposed(), context, add=bool(x.state_in))
    if x.state_out:
        steps.advance(x.state_in, x.state_out, x.query, x.value, to_end(tokens))
    return steps
