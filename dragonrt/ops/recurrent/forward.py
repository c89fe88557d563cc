"""The launches of `recurrent_attention`: a long sweep, all chunks at once, or each in turn."""

from dragonrt.ops.recurrent import long_sweep, sweep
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
from dragonrt.ops.recurrent.steps import Steps
from dragonrt.ops.recurrent.sweep import Arrays
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32
from dragonrt.runtime.layout import Layout


def launch(steps: Steps, x: Arrays) -> None:
    """A state that is carried in place is one Layout, given twice."""
    (batch, heads, tokens, channels), columns = x.query.shape, x.value.shape[3]
    if batch == 0:
        return
    kernel = _sweep_kernel(steps, x)
    if not kernel and (panels := Panels(x.query, columns)).serve(steps):
        if long_sweep.serves(steps, x):
            long_sweep.launch(steps, x)
        else:
            _all_chunks_at_once(steps, panels, x)
        return
    length = FusedChunk.tokens if kernel else chunk_length(tokens, channels, columns)
    carried = x.state_out
    if carried is None and tokens > length:
        carried = steps.scratch(FLOAT32, batch, heads, channels, columns)
    written: dict[tuple[int, Layout | None, Layout | None], Steps] = {}

    def chunk(size: int, before: Layout | None, after: Layout | None) -> Steps:
        if (size, before, after) not in written:
            # A sweep has the same kernels for every size.
            like = chunk(length, before, after) if size < length < tokens and not kernel else None
            inner = written[size, before, after] = steps.nested(like)
            query, value, context = [first_tokens(array, size, heads) for array in x[:3]]
            _chunk(inner, kernel, Arrays(query, value, context, before, after))
        return written[size, before, after]

    for start, size in chunks(tokens, length):
        before = carried if start else x.state_in
        after = carried if start + size < tokens else x.state_out
        steps.script.include(chunk(size, before, after).script, token_shifts(start, *x[:3]))


def _all_chunks_at_once(steps: Steps, panels: Panels, x: Arrays) -> None:
    (batch, heads, _, channels), columns = x.query.shape, x.value.shape[3]
    kept = steps.scratch(BFLOAT16, panels.chunks, batch, heads, channels, columns)
    scan = steps.nested()
    weighed = scan.scratch(BFLOAT16, *x.context.shape)
    panels.weigh(scan, x.value, weighed, to_end)
    scan.scan((x.state_in, x.state_out), x.query, weighed, kept, panels.length)
    steps.script.include(scan.script)

    def read(inner: Steps, panel: Panel) -> None:
        query, value, context = [panel.rows(array, heads) for array in x[:3]]
        _chunk(inner, None, Arrays(query, value, context, panel.states(kept), None), in_panel=True)

    panels.each(steps, read)


def _sweep_kernel(steps: Steps, x: Arrays) -> Sweep | None:
    """The kernel that passes over the state once, if one can serve and pays."""
    (*_, tokens, channels), columns, setting = x.query.shape, x.value.shape[3], steps.setting
    vectorized, stateful = sweep.vectorized_states(x), bool(x.state_in or x.state_out)
    if tokens == 1:
        return OneToken(setting.element, vectorized)
    aligned = vectorized and channels % 8 == 0 and x.query.tileable and x.value.tileable
    on_wgmma = steps.script.target.arch.features["wgmma"] and setting.tensor_cores
    if not (aligned and on_wgmma) or tokens == 0:
        return None
    short = tokens <= FusedChunk.tokens
    # bfloat16 is cheap enough to multiply that longer chunks, with fewer passes, win.
    if setting.element == BFLOAT16:
        pays = short and stateful
    else:
        pays = short or stateful or tokens >= 2 * columns
    return FusedChunk(setting.element, setting.limbs) if pays else None


def _chunk(steps: Steps, kernel: Sweep | None, x: Arrays, in_panel: bool = False) -> None:
    if kernel:
        first, second = sweep.calls(steps, kernel, x)
        steps.script.launch(kernel, *first)
        steps.script.launch(Finish(kernel.element), *second)
        return
    if tokens := x.query.shape[2]:
        dots, recalled = steps.dots(x.query, x.state_in and steps.operand(x.state_in))
        (weights,) = steps.mask(dots, tokens)
        if recalled:
            multiply = steps.multiply_onto_in_one_pass if in_panel else steps.multiply_onto
            multiply(weights, x.value.transposed(), recalled, FROM_START, x.context)
        else:
            steps.multiply(weights, x.value.transposed(), x.context)
    if x.state_out:
        steps.advance(x.state_in, x.state_out, x.query, x.value, to_end(tokens))
