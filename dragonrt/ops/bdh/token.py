"""The four launches of one token; see kernels/bdh/token.cuh."""

from dragonrt.ops.bdh import kernels
from dragonrt.ops.bdh.problem import Problem
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

_MOST_WIDTH = 1024  # whose rows fit in every card's shared memory
_ROWS_OF_A_BLOCK = 4


def serves(problem: Problem) -> bool:
    return problem.tokens == 1 and problem.width <= _MOST_WIDTH and not problem.options.save


def launch(script: Script, problem: Problem, out: Layout, rho_out: Layout | None) -> None:
    x, batch, heads, width = problem.inputs, problem.batch, problem.heads, problem.width
    rows, count = (
        1 if batch == 1 else _ROWS_OF_A_BLOCK,
        ceil_div(problem.neurons, kernels.Token.neurons),
    )
    blocks = ceil_div(batch, rows) * heads * count
    fired = script.scratch(FLOAT32, batch, heads, count * kernels.Token.neurons)
    parts = script.scratch_rows(FLOAT32, batch, heads, count, width)
    normalized = script.scratch(FLOAT32, batch, heads, width)
    shared = {"fired": fired, "parts": parts, "batch": batch, "neurons": problem.neurons}
    streamed = filter(None, (x.encoder, x.encoder_v, x.decoder, x.rho, rho_out))
    sizes = width, rows, all(y.tileable and y.shape[-1] % 8 == 0 for y in streamed)

    script.launch(
        kernels.TokenRecall(x.x.dtype, x.encoder.dtype, x.decoder.dtype, *sizes),
        blocks,
        kernels.TOKEN(inputs=x.x.shaped(batch, heads, width), encoder=x.encoder, **shared),
        kernels.TOKEN_STATE(before=x.rho, after=rho_out, rope=problem.rope),
    )
    by_head = parts.view((batch * heads, count, width), parts.strides[1:])
    _norm(script, by_head, None, normalized.view((batch * heads, width), normalized.strides[1:]))
    script.launch(
        kernels.TokenUpdate(FLOAT32, x.encoder_v.dtype, x.decoder.dtype, *sizes),
        blocks,
        kernels.TOKEN(inputs=normalized, encoder=x.encoder_v, **shared),
        kernels.TOKEN_DECODER(weight=problem.by_head(x.decoder), dropout=problem.dropout),
    )
    by_row = parts.view((batch, heads * count, width), (parts.strides[0], *parts.strides[2:]))
    _norm(script, by_row, x.x.permuted(0, 2), out.permuted(0, 2))


def _norm(script: Script, parts: Layout, x: Layout | None, out: Layout) -> None:
    rows, count, width = parts.shape
    call = kernels.TOKEN_NORM(parts=parts, x=x, out=out, count=count)
    script.launch(kernels.TokenNorm(out.dtype, width, bool(x)), rows, call)
