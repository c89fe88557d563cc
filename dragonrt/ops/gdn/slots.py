"""The slots that a batch's rows have in a pool of states or histories."""

from dragonrt.runtime import checks
from dragonrt.runtime.arch import Target
from dragonrt.runtime.dtypes import INDICES
from dragonrt.runtime.layout import Layout, Shape
from dragonrt.runtime.params import I64, POINTER, I64s, Packed, Struct

SLOTS = Struct("gdn::Slots", data=POINTER, stride=I64s(2), bytes_each=I64, pool_size=I64)


def check_slots(pool: Layout, slots: Layout | None, batch: int, axis: str = "B") -> None:
    if slots is not None:
        checks.dtype(slots, *INDICES)
        checks.shape(slots, axis, (batch,))
    elif pool.shape[0] < batch:
        raise ValueError(
            f"{pool.name}: expected a slot for each of the {batch} rows, or `slots`, "
            f"got {pool.shape[0]}"
        )


def check_write_slots(write_slots: Layout, sequences: int, tokens: Shape) -> None:
    """One for each sequence, or one for each of the tokens [B,T]."""
    checks.dtype(write_slots, *INDICES)
    if write_slots.shape not in ((sequences,), tokens):
        raise ValueError(
            f"write_slots: expected shape [B] = {[sequences]} or [B,T] = {list(tokens)}, "
            f"got {list(write_slots.shape)}"
        )


def slots_in(pool: Layout, slots: Layout | None) -> Packed | None:
    if slots is None:
        return None
    strides, size = (*slots.strides, 0)[:2], slots.dtype.itemsize
    return SLOTS(data=slots, stride=strides, bytes_each=size, pool_size=pool.shape[0])


def early_blocks(target: Target) -> int:
    """The first blocks of a launch, which may start before the previous kernel has ended.

    A prefetch has to wait for its slot, and repays that only in these.
    """
    return 2 * target.sm_count
