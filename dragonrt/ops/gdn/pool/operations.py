"""Making a pool with a log, and reading, writing and rewinding a pool's slots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.pool import either
from dragonrt.ops.gdn.pool.copy import copy_slots
from dragonrt.ops.gdn.pool.logged import LoggedPool
from dragonrt.reference import gdn_pool as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Arguments, Result
from dragonrt.runtime.dtypes import FLOAT32, INDICES, INT64
from dragonrt.runtime.layout import Array, Layout, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script

_ROW_WORDS = 32  # divides a slot


class NewArguments(NamedTuple):
    weight: Layout  # says where the pool goes
    memory: Layout


class NewOptions(NamedTuple):
    size: int
    format: str


class _New(Operation[NewArguments, NewOptions]):
    arguments, options = NewArguments, NewOptions
    results = ("memory",)

    def shapes(self, x: NewArguments, options: NewOptions) -> Sequence[Result]:
        words = either.from_text(options.format).record.itemsize // FLOAT32.itemsize
        return [Result("P,words", (options.size, words), FLOAT32)]

    def check(self, x: NewArguments, options: NewOptions) -> None:
        checks.floating(x.weight)

    def launches(self, script: Script, x: NewArguments, options: NewOptions) -> None:
        (size, words), (by_slot, by_word) = x.memory.shape, x.memory.strides
        shape = size, words // _ROW_WORDS, _ROW_WORDS
        copy_slots(script, None, x.memory.view(shape, (by_slot, _ROW_WORDS * by_word, by_word)))

    def on_host(self, x: Any, options: NewOptions) -> Sequence[Array]:
        return [np.broadcast_to(np.float32(0), self.shapes(x, options)[0].shape)]


class Options(NamedTuple):
    format: str


class _OnSlots(Operation[Arguments, Options]):
    """Its arguments start with the pool's and `slots`."""

    options = Options
    results: tuple[str, ...] = ()
    uploads = "slots", "tokens"

    def shapes(self, x: Any, options: Options) -> Sequence[Result]:
        return []

    def check(self, x: Any, options: Options) -> None:
        either.pool_of(x.history, x.state, options.format).check()
        _check_integers(x.slots, checks.rank(x.slots, "N")[0])

    def host_indices(self, indices: np.ndarray[Any, Any], x: Arguments) -> np.ndarray[Any, Any]:
        if indices.size and indices.dtype.kind not in "iu":
            raise TypeError(f"slots and tokens: expected int32 or int64, got {indices.dtype}")
        return indices.astype(INT64)


def _check_integers(x: Layout, count: int) -> None:
    checks.shape(x, "N", (count,))
    if count and not (x.on_host and x.dtype.kind in "iu"):  # an empty list has no integer type
        checks.dtype(x, *INDICES)


class ReadArguments(NamedTuple):
    state: Layout
    history: Layout | None
    slots: Layout
    history_out: Layout
    state_out: Layout


class _Read(_OnSlots[ReadArguments]):
    arguments = ReadArguments
    results = "history_out", "state_out"

    def shapes(self, x: ReadArguments, options: Options) -> Sequence[Result]:
        pool, (count,) = (
            either.pool_of(x.history, x.state, options.format),
            checks.rank(x.slots, "N"),
        )
        shapes = {"N,C,W-1": pool.history.shape[1:], "N,Hv,K,V": pool.states.shape[1:]}
        return [
            Result(axes, (count, *shape), working_type(x.state)) for axes, shape in shapes.items()
        ]

    def launches(self, script: Script, x: ReadArguments, options: Options) -> None:
        pool = either.pool_of(x.history, x.state, options.format)
        pool.read(script, x.slots, x.history_out, x.state_out, skips_zeros=False)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        pool = either.on_host(x, options.format)
        history, state = (np.zeros((len(x.slots), *shape)) for shape in pool.shapes)
        for n, slot in enumerate(x.slots):
            if slot in pool:
                history[n], state[n] = pool.read(slot)
        return history, state


class WriteArguments(NamedTuple):
    state: Layout
    history: Layout | None
    slots: Layout
    new_history: Layout
    new_state: Layout


class _Write(_OnSlots[WriteArguments]):
    arguments = WriteArguments
    updates = "state", "history"

    def check(self, x: WriteArguments, options: Options) -> None:
        super().check(x, options)
        pool = either.pool_of(x.history, x.state, options.format)
        validate.floats(x.new_history, "N,C,W-1", x.slots.size, *pool.history.shape[1:])
        validate.floats(x.new_state, "N,Hv,K,V", x.slots.size, *pool.states.shape[1:])

    def launches(self, script: Script, x: WriteArguments, options: Options) -> None:
        pool = either.pool_of(x.history, x.state, options.format)
        pool.write(script, x.slots, x.new_history, x.new_state)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        pool = either.on_host(x, options.format)
        for slot, history, state in zip(x.slots, x.new_history, x.new_state, strict=True):
            if slot in pool:
                pool.write(slot, history, state)
        return []


class RewindArguments(NamedTuple):
    state: Layout
    history: Layout | None
    slots: Layout
    tokens: Layout


class _Rewind(_OnSlots[RewindArguments]):
    arguments = RewindArguments
    updates = ("state",)

    def check(self, x: RewindArguments, options: Options) -> None:
        if x.history:
            raise ValueError(
                "rewind: expected a pool from new_pool, got the caller's arrays. "
                "Speculate on those with write_slots"
            )
        super().check(x, options)
        _check_integers(x.tokens, x.slots.size)

    def launches(self, script: Script, x: RewindArguments, options: Options) -> None:
        LoggedPool(x.state, either.from_text(options.format)).rewind(script, x.slots, x.tokens)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        pool = reference.LoggedPool(x.state, either.from_text(options.format))
        for slot, tokens in zip(x.slots, x.tokens.tolist(), strict=True):
            if slot in pool:
                pool.rewind(slot, tokens)
        return []


NEW_POOL = _New(weight="conv_weight")
READ, REWIND = _Read(**either.NAMES), _Rewind(**either.NAMES)
WRITE = _Write(**either.NAMES, new_history="history", new_state="state")
