"""A pool of states or histories, and the slots that a batch's rows have in it."""

from collections.abc import Mapping

from dragonrt.ops import checks
from dragonrt.ops.script import Field, Ref, wide
from dragonrt.runtime.arrays import Layout, Tensor
from dragonrt.runtime.dtypes import INDICES


def check_slots(name: str, pool: Layout, slots: Layout | None, batch: int) -> None:
    """`name` is the pool's."""
    checks.not_broadcast(name, pool)
    if slots is not None:
        checks.dtype("slots", slots, *INDICES)
        checks.shape("slots", slots, "B", (batch,))
    elif pool.shape[0] < batch:
        raise ValueError(
            f"{name}: expected a slot for each of the {batch} rows, or `slots`, got {pool.shape[0]}"
        )


def check_written(name: str, tensors: Mapping[str, Tensor]) -> None:
    """The pool `name`, and "out" if it is given, have memory of their own."""
    checks.apart(tensors, {"out": None, name: None})
    if tensors[name].layout.device is None:
        checks.writeable(name, tensors[name])


def slot_fields(slots: Ref | None, pool: Layout) -> tuple[Field, ...]:
    """As gdn::Slots."""
    if slots is None:
        return (bytes(40),)
    padding = bytes(16 - 8 * len(slots.shape))
    return slots, padding, wide(slots.layout.dtype.itemsize), wide(pool.shape[0])
