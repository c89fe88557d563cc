"""`dragonrt.StatePool`."""

from typing import Any, NamedTuple, TypeVar

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.pool.operations import READ, REWIND, WRITE
from dragonrt.runtime import checks
from dragonrt.runtime.layout import Array
from dragonrt.runtime.streams import Stream

Pool = TypeVar("Pool", bound="PoolArrays")


class SlotContents(NamedTuple):
    history: Array
    state: Array


class PoolArrays:
    """A pool as the operations take it (see either.py), whichever library's arrays it has."""

    def __init__(self, history: Array, state: Array, *, state_layout: str = "kv") -> None:
        checks.one_of("state_layout", state_layout, validate.STATE_LAYOUTS)
        for name, x in ("history", history), ("state", state):
            if x is None:
                raise TypeError(f"{name}: expected an array, got None")
        self._arrays, self._format = (state, history), state_layout


def with_log(kind: type[Pool], memory: Array, format: str) -> Pool:
    pool = kind.__new__(kind)
    pool._arrays, pool._format = (memory, None), format  # noqa: SLF001
    return pool


def arguments_of(pool: Any) -> tuple[tuple[Array, Array], str]:
    """Its state and history, and its format."""
    if not isinstance(pool, PoolArrays):
        raise TypeError(f"pool: expected a StatePool, got {type(pool).__name__}")
    return pool._arrays, pool._format  # noqa: SLF001


class StatePool(PoolArrays):
    """The histories and states of many sequences, a slot each, for `DeltaLayer.prefill` and `step`.

    This makes one of the caller's arrays, [P,C,W-1] and [P,Hv,K,V], or [P,Hv,V,K] with
    `state_layout="vk"`. They may have any float types and strides, and are current after every
    call. `DeltaLayer.new_pool` makes one that decodes faster and can `rewind`.

    `slots` is an array or a list [N] in every method. One outside the pool is passed over.
    """

    def read(self, slots: Array, *, stream: Stream = None) -> SlotContents:
        """Float32 copies, [N,C,W-1] and [N,Hv,K,V], or zeros for a slot outside the pool."""
        arguments = *self._arrays, validate.index_array("slots", slots)
        return SlotContents(*READ.run(arguments, (self._format,), stream))

    def write(self, slots: Array, history: Array, state: Array, *, stream: Stream = None) -> None:
        """Replaces the slots by `history` [N,C,W-1] and `state` [N,Hv,K,V], of any float types."""
        arguments = *self._arrays, validate.index_array("slots", slots), history, state
        WRITE.run(arguments, (self._format,), stream)

    def rewind(self, slots: Array, tokens: Array, *, stream: Stream = None) -> None:
        """Takes back `tokens` [N] tokens of each slot's last step, from state and history alike.

        Counts add up, to at most that step's length. It needs a pool from `new_pool`.
        """
        indices = validate.index_array("slots", slots), validate.index_array("tokens", tokens)
        REWIND.run((*self._arrays, *indices), (self._format,), stream)
