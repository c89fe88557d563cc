"""The launches of `rwkv8` and of its backward pass.

The recurrence is linear in its columns, so more than a block can hold are taken in several passes.
"""

from collections.abc import Iterator
from typing import Any

from dragonrt.ops.matmul.choose import Target
from dragonrt.ops.recurrent import sweep
from dragonrt.ops.recurrent.steps import Setting, Steps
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
from dragonrt.ops.script import Field, Pointer, Ref, Script, any_floats, view
from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.dtypes import FLOAT32

Arrays = dict[str, Any]  # a Ref, or None, by the argument's name

_WITH_COLUMNS = (
    "value",
    "out",
    "grad_context",
    "value_gradient",
    "rho",
    "rho_out",
    "grad_rho",
    "rho_gradient",
)
_RECALLED = (CHUNK + 2) * SLAB  # floats in rwkv8::Recalled
_MOST_SUMMANDS = 16
_BLOCKS_TO_FILL = 2  # for each multiprocessor


def forward(target: Target, arrays: Arrays) -> Script:
    if arrays["query"].shape[2] == 1 and arrays["query"].shape[0] > 0:
        return _one_token(target, arrays)
    whole_call = Script()
    for x, _, last in _passes(arrays, most_columns(Forward, target.arch)):
        script = _Pass(target, x, whole_call)
        config = script.configure(Forward)
        parts = script.parts(config)
        totals = script.scratch(FLOAT32, *parts.shape[:4])
        # Every pass reads the old norm, which the new one may overwrite.
        states = view(x["rho_out"], 4), view(x["rho_norm_out"] if last else None, 3)
        script.sweep(config, parts.shape[0], *states, parts, totals)
        script.combine(config, parts, totals, x["out"])
        whole_call.include(script, {})
    return whole_call


def backward(target: Target, arrays: Arrays, exact: bool) -> Script:
    whole_call, (batch, heads, tokens, channels) = Script(), arrays["query"].shape
    decay_parts = whole_call.scratch(FLOAT32, batch, heads, channels)
    for x, first, last in _passes(arrays, most_columns(Reverse, target.arch)):
        script, chunks = _Pass(target, x, whole_call), ceil_div(tokens, CHUNK)
        recalled = script.scratch(FLOAT32, batch, heads, chunks, script.slabs, _RECALLED)
        records = (
            Pointer(recalled),
            Pointer(script.scratch(FLOAT32, batch, heads, chunks, CHUNK**2)),
        )
        grad, config = x["grad_context"], script.configure(Reverse, exact)
        script.sweep(script.configure(Recall, exact), script.slabs, grad, *records)
        summands, parts = script.total(recalled), script.parts(config)
        gradients = view(x["grad_rho"], 4), view(x["grad_rho_norm"] if first else None, 3)
        script.sweep(
            config,
            parts.shape[0],
            *(grad, *records, *gradients),
            *(x["query_gradient"], parts, view(x["rho_gradient"], 4)),
            *(view(x["rho_norm_gradient"], 3), decay_parts, not first, summands),
        )
        script.combine(config, parts, None, x["value_gradient"], decay_parts if last else None)
        whole_call.include(script, {})
    return whole_call


def _one_token(target: Target, x: Arrays) -> Script:
    script, element = Script(), x["query"].layout.dtype
    value = x["value"].shaped(*x["out"].shape)
    arrays = sweep.Arrays(x["query"], value, x["out"], x["rho"], x["rho_out"])
    kernels = Token(element, sweep.whole_states(arrays)), TokenFinish(element)
    norm, setting = view(x["rho_norm"], 3), Setting(target, element, True, x["decay"])
    more_fields = (norm,), (x["query"], norm, view(x["rho_norm_out"], 3))
    sweep.launch_sweep(script, setting, kernels, arrays, more_fields)
    return script


def _passes(arrays: Arrays, width: int) -> Iterator[tuple[Arrays, bool, bool]]:
    """The arrays cut to each pass's columns, and whether it is the first and the last."""
    columns = arrays["value"].shape[3]
    for start in range(0, columns, width):
        size = min(width, columns - start)
        cut = {
            name: x._replace(offset=start * x.layout.strides[3]).shaped(*x.shape[:3], size)
            for name in _WITH_COLUMNS
            if (x := arrays[name])
        }
        yield arrays | cut, start == 0, start + size == columns


class _Pass(Script):
    def __init__(self, target: Target, x: Arrays, outer: Script) -> None:
        super().__init__(outer)
        self._target, self._x = target, x
        self._batch, self._heads, self._tokens, self._channels = x["query"].shape
        self._columns = x["value"].shape[3]
        self.slabs: int = ceil_div(self._channels, SLAB)

    def configure(self, kind: type[Kind], exact: bool = False) -> Kind:
        rows = [x.layout for name in ("query", "value", "grad_context") if (x := self._x[name])]
        query, *others = (layout.shape[3] % 8 == 0 and layout.tileable for layout in rows)
        whole = query, all(others)
        return configure(kind, self._target.arch, rows[0].dtype, self._columns, whole, exact)

    def total(self, recalled: Ref) -> int:
        """The slabs whose `sums` every slab must add up. If they are many, the first gets all."""
        if self.slabs <= _MOST_SUMMANDS:
            return self.slabs
        by_slab = recalled.layout.permuted(3, 0, 1, 2, 4)
        shape, offset = (*by_slab.shape[:4], 2 * CHUNK), 4 * (_RECALLED - 2 * CHUNK)
        sums = Ref(recalled.name, by_slab.view(shape, by_slab.strides), recalled.offset + offset)
        steps = Steps(Setting(self._target, FLOAT32, True, None), self)
        steps.weigh(sums, sums._replace(layout=by_slab.view(shape[1:], by_slab.strides[1:])))
        self.include(steps, {})
        return 1

    def parts(self, config: Sweep) -> Ref:
        """One for each block of a head: enough to fill the card, within the scratch allowed."""
        padded = 32 * config.patches
        allowed = 2 * config.element.itemsize * (self._channels + self._columns)
        affordable = allowed // (config.part.itemsize * padded)
        filling = ceil_div(
            _BLOCKS_TO_FILL * self._target.multiprocessors, max(1, self._batch * self._heads)
        )
        # A part in bfloat16 is rounded each time that a slab is added to it.
        least = ceil_div(self.slabs, 4) if config.part != FLOAT32 else 1
        splits = ceil_div(self.slabs, ceil_div(self.slabs, max(least, min(affordable, filling))))
        return self.scratch(config.part, splits, self._batch, self._heads, self._tokens, padded)

    def sweep(self, config: Sweep, splits: int, *fields: Field) -> None:
        x, rows = self._x, (self._batch, self._heads, self._tokens)
        self.launch(
            config,
            self._batch * self._heads * splits,
            *(x["query"], x["value"].shaped(*rows, self._columns), *any_floats(x["decay"])),
            *(view(x["rho"], 4), view(x["rho_norm"], 3)),
            *(self._heads, self._tokens, self._channels, self._columns, splits, self.slabs),
            *fields,
        )

    def combine(
        self,
        source: Sweep,
        parts: Ref,
        totals: Ref | None,
        out: Ref,
        decay_parts: Ref | None = None,
    ) -> None:
        config, (batch, heads, tokens, columns) = Combine(source.element, source.part), out.shape
        row_blocks = ceil_div(batch * heads * tokens * ceil_div(columns, 8), config.threads)
        decay_blocks = self._heads * ceil_div(self._channels, config.threads) if decay_parts else 0
        decay_fields = view(decay_parts, 3), *any_floats(self._x["decay_gradient"])
        self.launch(
            config,
            row_blocks + decay_blocks,
            *(parts, view(totals, 4), out, *decay_fields),
            *(parts.shape[0], self._heads // heads, *out.shape, self._channels, row_blocks),
        )
