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

from dragonrt.ops.matmul import choose
from dragonrt.ops.params import any_floats
from dragonrt.ops.recurrent import params
from dragonrt.ops.recurrent.chunking import (
    FROM_START,
    Ramp,
    chunk_length,
    chunks,
    first_tokens,
    to_end,
    token_shifts,
)
from dragonrt.ops.recurrent.configs import DecayGrad, DecayGradTotal, QueryGradient
from dragonrt.ops.recurrent.panels import Panel, Panels
from dragonrt.ops.recurrent.steps import Steps
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from dragonrt.runtime.layout import Layout


class Arrays(NamedTuple):
    query: Layout
    value: Layout
    grad_context: Layout
    query_gradient: Layout
    value_gradient: Layout
    rho: Layout | None
    grad_rho: Layout | None
    rho_gradient: Layout | None
    decay_gradient: Layout | None


def launch(steps: Steps, x: Arrays) -> None:
    panels = Panels(x.query, x.value.shape[3])
    (batch, heads), at_once = x.query.shape[:2], panels.serve(steps)
    partials = None
    if x.decay_gradient:
        rows = max(batch, panels.all[0].matrices, QueryGradient.most_warps) if at_once else batch
        partials = steps.scratch(FLOAT32, rows, heads, DecayGrad.partials)
        steps.weigh(None, partials.ranked(4))
    if at_once:
        _all_chunks_at_once(steps, panels, x, partials)
    else:
        _chunk_after_chunk(steps, x, partials)
    if partials:
        out, batches = any_floats(x.decay_gradient), partials.shape[0]
        total = params.DECAY_GRAD_TOTAL(partials=partials, out=out, batches=batches)
        steps.script.launch(DecayGradTotal(), heads, total)


def _all_chunks_at_once(steps: Steps, panels: Panels, x: Arrays, partials: Layout | None) -> None:
    (batch, heads, tokens, channels), columns = x.query.shape, x.value.shape[3]
    grad, value = (steps.scratch(BFLOAT16, batch, heads, tokens, columns) for _ in range(2))
    states_shape = panels.chunks, batch, heads, channels, columns
    rho, later = (steps.scratch(BFLOAT16, *states_shape) for _ in range(2))
    panels.weigh(steps, x.grad_context, grad, lambda _: FROM_START)
    panels.weigh(steps, x.value, value, to_end)
    steps.scan((x.rho, None), x.query, value, rho, panels.length)
    steps.scan((x.grad_rho, x.rho_gradient), x.query, grad, later, panels.length, reverse=True)
    # From here on TMA loads G as it is, and the weighed one's memory is free for a copy.
    if not choose.tileable(x.grad_context.batched()):
        x = x._replace(grad_context=steps.weigh(x.grad_context, grad))

    def chunks_of(inner: Steps, panel: Panel) -> None:
        own = *(panel.rows(array, heads) for array in x[:4]), panel.rows(x.value_gradient)
        arrays = Arrays._make((*own, panel.states(rho), panel.states(later), None, None))
        _chunk(inner, arrays, partials, panel.rows(value))

    panels.each(steps, chunks_of)


def _chunk_after_chunk(steps: Steps, x: Arrays, partials: Layout | None) -> None:
    (batch, heads, tokens, channels), columns = x.query.shape, x.value.shape[3]
    state_shape, length = (batch, heads, channels, columns), chunk_length(tokens, channels, columns)
    ranges = list(chunks(tokens, length)) if batch else []
    # It holds the state in the first pass and the state's gradient in the second.
    carried = x.rho_gradient or steps.scratch(FLOAT32, *state_shape) if len(ranges) > 1 else None
    kept = [steps.scratch(steps.setting.operand, *state_shape) for _ in ranges[1:]]
    # The chunks share their steps, in which this name stands for each one's entry of `kept`.
    own = kept[0]._replace(name="kept", offset=0) if kept else None

    @functools.cache
    def forward(before: Layout | None, after: Layout) -> Steps:
        assert own is not None
        inner = steps.nested()
        query, value = (first_tokens(array, length, heads) for array in x[:2])
        inner.advance(before, after, query, value, to_end(length))
        inner.weigh(after, own)
        return inner

    @functools.cache
    def backward(
        size: int, rho: Layout | None, after: Layout | None, before: Layout | None
    ) -> Steps:
        rows = [first_tokens(array, size, heads) for array in x[:4]]
        like = backward(length, rho, after, before) if size < length < tokens else None
        inner, value_gradient = steps.nested(like), first_tokens(x.value_gradient, size)
        _chunk(inner, Arrays._make((*rows, value_gradient, rho, after, before, None)), partials)
        return inner

    for (start, _), copy in zip(ranges, kept, strict=False):
        moves = {**token_shifts(start, *x[:2]), "kept": (copy.name, copy.offset)}
        steps.script.include(forward(carried if start else x.rho, carried).script, moves)
    for index, (start, size) in reversed(list(enumerate(ranges))):
        rho, before, moves = x.rho, x.rho_gradient, dict(token_shifts(start, *x[:5]))
        if index:
            rho, before = own, carried
            moves["kept"] = kept[index - 1].name, kept[index - 1].offset
        after = carried if start + size < tokens else x.grad_rho
        steps.script.include(backward(size, rho, after, before).script, moves)


def _chunk(steps: Steps, x: Arrays, partials: Layout | None, weighed: Layout | None = None) -> None:
    """Here `rho`, `grad_rho` and `rho_gradient` are those at the chunk's own two ends.

    A panel gives the `weighed` V, and then gets dQ in one pass.
    """
    query, value, grad, tokens = x.query, x.value, x.grad_context, x.query.shape[2]
    if tokens:
        later = x.grad_rho and steps.operand(x.grad_rho)
        dots, sent = steps.dots(query, later)
        gradients = steps.parts(grad, value, lower=True)
        weights, mixing = steps.mask(dots, tokens, gradients, partials)
        if weighed:
            assert x.rho is not None
            assert later is not None
            own = mixing, query.transposed()
            steps.query_gradient((grad, x.rho), own, (weighed, later), x.query_gradient, partials)
        else:
            _query_gradient(steps, x, mixing, partials)

        total = steps.accumulator(x.value_gradient, wide=bool(later))
        if sent:
            steps.weigh(sent, total, to_end(tokens))
            if partials:
                steps.decay_grad(sent, value, to_end(tokens), partials)
        steps.multiply(weights.transposed(), grad.transposed(), total, add=bool(later))
        steps.round_into(total, x.value_gradient)
    if x.rho_gradient:
        steps.advance(x.grad_rho, x.rho_gradient, query, grad, FROM_START)


def _query_gradient(steps: Steps, x: Arrays, mixing: Layout, partials: Layout | None) -> None:
    """What `Steps.query_gradient` does, a product at a time, for any types and strides."""
    query, value, grad, tokens = x.query, x.value, x.grad_context, x.query.shape[2]
    rho, later = x.rho and steps.operand(x.rho), x.grad_rho and steps.operand(x.grad_rho)
    # The query's gradient is large, so it is widened only where a term might leave its range.
    wide = steps.setting.element == FLOAT16 and bool(rho or later)
    total = steps.accumulator(x.query_gradient, wide=wide)
    steps.multiply_into_dense(mixing, query.transposed(), total)
    if later:
        steps.multiply_into_dense(steps.operand(value, to_end(tokens)), later, total, add=True)
    if rho:
        steps.multiply_into_dense(steps.operand(grad, FROM_START), rho, total, add=True)
    steps.round_into(total, x.query_gradient)
    if rho and partials:
        steps.decay_grad(steps.parts(query, rho.transposed()), grad, FROM_START, partials)
        if x.grad_rho:
            steps.decay_grad(x.grad_rho, rho, Ramp(tokens), partials)
