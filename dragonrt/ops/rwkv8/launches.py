"""The launches of `rwkv8` and of its backward pass.

The recurrence is linear in its columns, so more than a block can hold are taken in several passes.
"""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from dragonrt.ops.matmul.batched import Setting
from dragonrt.ops.params import any_floats
from dragonrt.ops.recurrent import sweep
from dragonrt.ops.recurrent.params import pack_decay
from dragonrt.ops.recurrent.steps import Steps
from dragonrt.ops.rwkv8 import params
from dragonrt.ops.rwkv8.configs import (
    CHUNK,
    SLAB,
    Combine,
    Forward,
    Kind,
    Recall,
    Reverse,
    Sweep,
    Token,
    TokenFinish,
    configure,
    most_columns,
)
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import Packed
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

_RECALLED = (CHUNK + 2) * SLAB  # floats in rwkv8::Recalled
_MOST_SUMMANDS = 16
_BLOCKS_TO_FILL = 2  # for each SM
_WITH_COLUMNS = {"value", "out", "grad_context", "value_gradient"}
_WITH_COLUMNS |= {"rho", "rho_out", "grad_rho", "rho_gradient"}


class ForwardArguments(NamedTuple):
    query: Layout
    value: Layout
    decay: Layout
    rho: Layout | None
    rho_norm: Layout | None
    out: Layout
    rho_out: Layout | None
    rho_norm_out: Layout | None


class BackwardArguments(NamedTuple):
    query: Layout
    value: Layout
    decay: Layout
    grad_context: Layout
    rho: Layout | None
    rho_norm: Layout | None
    grad_rho: Layout | None
    grad_rho_norm: Layout | None
    query_gradient: Layout
    value_gradient: Layout
    decay_gradient: Layout
    rho_gradient: Layout | None
    rho_norm_gradient: Layout | None


Arguments = TypeVar("Arguments", ForwardArguments, BackwardArguments)


def forward(script: Script, arguments: ForwardArguments) -> None:
    batch, _, tokens, _ = arguments.query.shape
    if tokens == 1 and batch > 0:
        _one_token(script, arguments)
        return
    for own in _passes(script, arguments, most_columns(Forward, script.target.arch)):
        x, config = own.x, own.configure(Forward)
        parts = own.parts(config)
        totals = own.script.scratch_rows(FLOAT32, *parts.shape[:4])
        call = params.FORWARD(
            sweep=own.sweep(parts.shape[0]),
            rho_out=x.rho_out,
            # Every pass reads the old norm, which the new one may overwrite.
            rho_norm_out=x.rho_norm_out if own.last else None,
            parts=parts,
            totals=totals,
        )
        own.script.launch(config, own.heads * parts.shape[0], call)
        own.combine(config, parts, totals, x.out)
        script.include(own.script)


def backward(script: Script, arguments: BackwardArguments, exact: bool) -> None:
    batch, heads, tokens, channels = arguments.query.shape
    decay_parts = script.scratch_rows(FLOAT32, batch, heads, channels)
    chunks = ceil_div(tokens, CHUNK)
    for own in _passes(script, arguments, most_columns(Reverse, script.target.arch)):
        x, config = own.x, own.configure(Reverse, exact, own.x.grad_context)
        recalled = own.script.scratch(FLOAT32, batch, heads, chunks, own.slabs, _RECALLED)
        shared = {
            "grad_context": x.grad_context,
            "recalled": recalled,
            "agreements": own.script.scratch(FLOAT32, batch, heads, chunks, CHUNK**2),
        }
        recall = params.RECALL(sweep=own.sweep(own.slabs), **shared)
        own.script.launch(
            own.configure(Recall, exact, x.grad_context), own.heads * own.slabs, recall
        )
        summands, parts = own.total(recalled), own.parts(config)
        reverse = params.REVERSE(
            sweep=own.sweep(parts.shape[0]),
            **shared,
            grad_rho=x.grad_rho,
            grad_rho_norm=x.grad_rho_norm if own.first else None,
            query_gradient=x.query_gradient,
            parts=parts,
            rho_gradient=x.rho_gradient,
            rho_norm_gradient=x.rho_norm_gradient,
            decay_parts=decay_parts,
            adds=not own.first,
            summands=summands,
        )
        own.script.launch(config, own.heads * parts.shape[0], reverse)
        finished = decay_parts if own.last else None
        own.combine(config, parts, None, x.value_gradient, finished, x.decay_gradient)
        script.include(own.script)


def _one_token(script: Script, x: ForwardArguments) -> None:
    element, value = x.query.dtype, x.value.shaped(*x.out.shape)
    arrays = sweep.Arrays(x.query, value, x.out, x.rho, x.rho_out)
    config = Token(element, sweep.vectorized_states(arrays))
    steps = Steps(script, Setting.of(element, "highest"), pack_decay(_matrix(x.decay)))
    first, second = sweep.calls(steps, config, arrays)
    script.launch(config, first.blocks, params.TOKEN(sweep=first.argument, rho_norm=x.rho_norm))
    finish = params.TOKEN_FINISH(
        parts=second.argument, query=x.query, rho_norm=x.rho_norm, rho_norm_out=x.rho_norm_out
    )
    script.launch(TokenFinish(element), second.blocks, finish)


def _matrix(decay: Layout) -> Layout:
    """[H,L], from that or [1,H,L]."""
    return decay.view(decay.shape[-2:], decay.strides[-2:])


class _Pass(Generic[Arguments]):
    """The launches for some of the columns, which share their scratch memory with the next ones."""

    def __init__(self, outer: Script, x: Arguments, first: bool, last: bool) -> None:
        self.script, self.first, self.last = outer.nested(), first, last
        self.x: Arguments = x
        self._rows, self._channels, self._columns = (
            x.query.shape[:3],
            x.query.shape[3],
            x.value.shape[3],
        )
        self.heads = self._rows[0] * self._rows[1]  # of the whole batch
        self.slabs = ceil_div(self._channels, SLAB)

    def configure(self, kind: type[Kind], exact: bool = False, *more_rows: Layout) -> Kind:
        rows = self.x.query, self.x.value, *more_rows
        query, *others = (y.shape[3] % 8 == 0 and y.tileable for y in rows)
        arch, vectorized = self.script.target.arch, (query, all(others))
        return configure(kind, arch, rows[0].dtype, self._columns, vectorized, exact)

    def sweep(self, splits: int) -> Packed:
        x = self.x
        return params.SWEEP(
            query=x.query,
            value=x.value.shaped(*self._rows, self._columns),
            decay=any_floats(_matrix(x.decay)),
            rho=x.rho,
            rho_norm=x.rho_norm,
            heads=self._rows[1],
            tokens=self._rows[2],
            channels=self._channels,
            columns=self._columns,
            splits=splits,
            slabs=self.slabs,
        )

    def total(self, recalled: Layout) -> int:
        """The slabs whose `sums` every slab must add up. If they are many, the first gets all."""
        if self.slabs <= _MOST_SUMMANDS:
            return self.slabs
        sums = recalled.permuted(3, 0, 1, 2, 4).sliced(4, _RECALLED - 2 * CHUNK, 2 * CHUNK)
        first = sums.view(sums.shape[1:], sums.strides[1:])
        Steps(self.script, Setting.of(FLOAT32, "highest")).weigh(sums, first)
        return 1

    def parts(self, config: Sweep) -> Layout:
        """One for each block of a head: enough to fill the card, within the scratch allowed."""
        padded = 32 * config.patches
        allowed = 2 * config.element.itemsize * (self._channels + self._columns)
        affordable = allowed // (config.part.itemsize * padded)
        filling = ceil_div(_BLOCKS_TO_FILL * self.script.target.sm_count, max(1, self.heads))
        # A part in bfloat16 is rounded each time that a slab is added to it.
        least = ceil_div(self.slabs, 4) if config.part != FLOAT32 else 1
        splits = ceil_div(self.slabs, ceil_div(self.slabs, max(least, min(affordable, filling))))
        return self.script.scratch(config.part, splits, *self._rows, padded)

    def combine(
        self,
        source: Sweep,
        parts: Layout,
        totals: Layout | None,
        out: Layout,
        decay_parts: Layout | None = None,
        decay_gradient: Layout | None = None,
    ) -> None:
        config, (batch, heads, tokens, columns) = Combine(source.element, source.part), out.shape
        row_blocks = ceil_div(batch * heads * tokens * ceil_div(columns, 8), config.threads)
        decay_blocks = (
            self._rows[1] * ceil_div(self._channels, config.threads) if decay_parts else 0
        )
        call = params.COMBINE(
            parts=parts,
            totals=totals,
            out=out,
            decay_parts=decay_parts,
            decay_gradient=decay_gradient and any_floats(_matrix(decay_gradient)),
            splits=parts.shape[0],
            heads_in_each=self._rows[1] // heads,
            batches=batch,
            heads=heads,
            tokens=tokens,
            columns=columns,
            channels=self._channels,
            row_blocks=row_blocks,
        )
        self.script.launch(config, row_blocks + decay_blocks, call)


def _passes(script: Script, x: Arguments, width: int) -> Iterator[_Pass[Arguments]]:
    columns = x.value.shape[3]
    for start in range(0, columns, width):
        size = min(width, columns - start)
        cut: list[Any] = [
            y.shaped(*y.shape).sliced(3, start, size) if y and name in _WITH_COLUMNS else y
            for name, y in zip(x._fields, x, strict=True)
        ]
        yield _Pass(script, type(x)(*cut), start == 0, start + size == columns)
