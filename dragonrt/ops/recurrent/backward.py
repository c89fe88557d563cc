"""The launches of `recurrent_attention_backward`.

With G the context's gradient, rho the state before a chunk of n tokens, A the gradient of the state
after it, and P and W as in kernels/recurrent/mask.cuh:

    dQ = W Q + (d^t G) rho^T + (d^(n - t) V) A^T         dV = P^T G + d^(n - t) Q A
    A  = d^n A + Q^T (d^t G)

Either two scans leave rho and A for all chunks at once (panels.py), or a first pass keeps the state
before each chunk and a second takes the chunks from last to first.
"""

import functools
from typing import NamedTuple

from dragonrt.ops.recurrent.chunking import (
    FROM_START,
    Ramp,
    chunk_length,
    chunks,
    first_tokens,
    to_end,
    token_shifts,
)
from dragonrt.ops.recurrent.configs import SlopeTotal
from dragonrt.ops.recurrent.panels import Panel, Panels
from dragonrt.ops.recurrent.steps import Setting, Steps
from dragonrt.ops.script import Ref, any_floats, wide
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32


class Arrays(NamedTuple):
    query: Ref
    value: Ref
    grad_context: Ref
    query_gradient: Ref
    value_gradient: Ref
    rho: Ref | None
    grad_rho: Ref | None
    rho_gradient: Ref | None
    decay_gradient: Ref | None


def script(setting: Setting, x: Arrays) -> Steps:
    steps, panels = Steps(setting), Panels(x.query, x.value.shape[3])
    (batch, heads), at_once = x.query.shape[:2], panels.serve(setting)
    slots = None
    if x.decay_gradient:
        matrices = panels.all[0].matrices if at_once else 0
        slots = steps.scratch(FLOAT32, max(batch, matrices), heads, SlopeTotal.slots)
        steps.weigh(None, slots.ranked(4))
    if at_once:
        _all_chunks_at_once(steps, panels, x, slots)
    else:
        _chunk_after_chunk(steps, x, slots)
    if slots:
        fields = slots, *any_floats(x.decay_gradient), wide(slots.shape[0])
        steps.launch(SlopeTotal(), heads, *fields)
    return steps


def _all_chunks_at_once(steps: Steps, panels: Panels, x: Arrays, slots: Ref | None) -> None:
    (batch, heads, tokens, channels), columns = x.query.shape, x.value.shape[3]
    # Side by side, so that one product gives dQ both of its terms with a state.
    rows = steps.scratch(BFLOAT16, batch, heads, tokens, 2 * columns)
    states = steps.scratch(BFLOAT16, panels.chunks, batch, heads, channels, 2 * columns)
    (grad, value), (rho, later) = _halves(rows), _halves(states)
    panels.weigh(steps, x.grad_context, grad, lambda _: FROM_START)
    panels.weigh(steps, x.value, value, to_end)
    steps.scan((x.rho, None), x.query, value, rho, panels.length)
    steps.scan((x.grad_rho, x.rho_gradient), x.query, grad, later, panels.length, reverse=True)

    def chunks_of(inner: Steps, panel: Panel) -> None:
        own = *(panel.rows(array, heads) for array in x[:4]), panel.rows(x.value_gradient)
        arrays = Arrays._make((*own, panel.states(rho), panel.states(later), None, None))
        _chunk(inner, arrays, slots, (panel.rows(rows), panel.states(states)))

    panels.each(steps, chunks_of)


def _halves(x: Ref) -> tuple[Ref, Ref]:
    left = x.shaped(*x.shape[:-1], x.shape[-1] // 2)
    return left, left._replace(offset=x.offset + left.shape[-1] * x.layout.strides[-1])


def _chunk_after_chunk(steps: Steps, x: Arrays, slots: Ref | None) -> None:
    (batch, heads, tokens, channels), columns = x.query.shape, x.value.shape[3]
    setting, state_shape = steps.setting, (batch, heads, channels, columns)
    length = chunk_length(tokens, channels, columns)
    pieces = list(chunks(tokens, length)) if batch else []
    # It holds the state in the first pass and the state's gradient in the second.
    carried = x.rho_gradient or steps.scratch(FLOAT32, *state_shape) if len(pieces) > 1 else None
    kept = [steps.scratch(setting.operand, *state_shape) for _ in pieces[1:]]

    @functools.cache
    def forward(size: int, before: Ref | None, after: Ref) -> Steps:
        inner = Steps(setting, steps)
        query, value = (first_tokens(array, size, heads) for array in x[:2])
        inner.advance(before, after, query, value, to_end(size))
        return inner

    @functools.cache
    def backward(size: int, rho: Ref | None, after: Ref | None, before: Ref | None) -> Steps:
        rows = [first_tokens(array, size, heads) for array in x[:4]]
        like = backward(length, rho, after, before) if size < length < tokens else None
        inner, value_gradient = Steps(setting, steps, like), first_tokens(x.value_gradient, size)
        _chunk(inner, Arrays._make((*rows, value_gradient, rho, after, before, None)), slots)
        return inner

    for (start, size), copy in zip(pieces, kept, strict=False):
        assert carried is not None
        steps.include(
            forward(size, carried if start else x.rho, carried), token_shifts(start, *x[:2])
        )
        steps.weigh(carried, copy)
    for index, (start, size) in reversed(list(enumerate(pieces))):
        rho, before, moves = x.rho, x.rho_gradient, token_shifts(start, *x[:5])
        if index:
            copy = kept[index - 1]
            rho, before = Ref("kept", copy.layout), carried
            moves = {**moves, rho.name: (copy.name, copy.offset)}
        after = carried if start + size < tokens else x.grad_rho
        steps.include(backward(size, rho, after, before), moves)


def _chunk(
    steps: Steps, x: Arrays, slots: Ref | None, joined: tuple[Ref, Ref] | None = None
) -> None:
    """Here `rho`, `grad_rho` and `rho_gradient` are those at the chunk's own two ends.

    `joined` is the weighed G beside the weighed V, and rho beside A.
    """
    query, value, grad, tokens = x.query, x.value, x.grad_context, x.query.shape[2]
    if tokens:
        weights, mixing = steps.mask(query, steps.parts(grad, value, lower=True), slots)
        rho, later = (steps.operand(state) if state else None for state in (x.rho, x.grad_rho))
        # This one is large, so it is widened only where a term might pass the type's range.
        wide = steps.setting.element == FLOAT16 and bool(rho or later)
        with steps.summed(x.query_gradient, wide=wide) as total:
            steps.multiply(mixing, query.transposed(), total)
            if joined:
                steps.multiply(*joined, total, add=True)
            if later and not joined:
                steps.multiply(steps.operand(value, to_end(tokens)), later, total, add=True)
            if rho and not joined:
                steps.multiply(steps.operand(grad, FROM_START), rho, total, add=True)
        with steps.summed(x.value_gradient, wide=bool(later)) as total:
            if later:
                sent = steps.parts(query, later.transposed())
                steps.weigh(sent, total, to_end(tokens))
                if slots:
                    steps.slope(sent, value, to_end(tokens), slots)
            steps.multiply(weights.transposed(), grad.transposed(), total, add=bool(later))
        if rho and slots:
            steps.slope(steps.parts(query, rho.transposed()), grad, FROM_START, slots)
            if x.grad_rho:
                steps.slope(x.grad_rho, rho, Ramp(tokens), slots)
    if x.rho_gradient:
        steps.advance(x.grad_rho, x.rho_gradient, query, grad, FROM_START)
