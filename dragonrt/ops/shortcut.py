"""Decoding calls are short and come in floods, so the host does as little as it can for each."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from dragonrt.ops.call import Plan
from dragonrt.runtime.arch import requested
from dragonrt.runtime.arrays import ALIGNMENT, RECORDINGS, Array
from dragonrt.runtime.device import Stream

_REMEMBERED_PLANS = 1024

Arrays: TypeAlias = Sequence[Array]  # in the order of their names; None for one that is not given


def with_shortcut(
    names: Sequence[str], careful: Callable[[dict[str, Array], Any, Stream], tuple[Plan, Array]]
) -> Callable[[Arrays, Any, Stream], Array]:
    """An operation on (arrays, options, stream) whose one result is its last array, "out".

    CuPy arrays that are laid out like those of an earlier call go straight to that call's plan.
    Anything else takes the `careful` way, which returns its plan and its result.
    """
    plans: dict[Hashable, tuple[Any, ...]] = {}

    def slowly(arrays: Arrays, options: Any, stream: Stream) -> tuple[Plan, Array]:
        return careful(dict(zip(names, arrays, strict=True)), options, stream)

    def call(arrays: Arrays, options: Any, stream: Stream) -> Array:
        facts, addresses = [options, requested()], {}
        try:
            for index, x in enumerate(arrays):
                if x is not None:
                    memory = x.data
                    address = addresses[names[index]] = memory.ptr
                    strides = x._c_contiguous or x.strides  # CuPy builds that tuple each time
                    facts += index, x.shape, strides, x.dtype, address % ALIGNMENT, memory.device_id
            key = tuple(facts)
            known = plans.get(key)
        except (AttributeError, TypeError, ValueError):  # another kind of array, or a bad option
            return slowly(arrays, options, stream)[1]

        out, overlaps = arrays[-1], len(set(addresses.values())) < len(addresses)
        if known is None or overlaps or RECORDINGS:
            plan, out = slowly(arrays, options, stream)
            if len(plans) >= _REMEMBERED_PLANS:
                plans.clear()
            if plan.device is not None and all(addresses.values()):  # an empty array has no device
                plans[key] = plan.device, plan.run, plan.results["out"]
            return out

        device = known[0]
        if stream is None and (handle := device.current_stream()) is not None:
            return _enqueue(known, handle, out, addresses)
        with device.on(stream) as handle:
            return _enqueue(known, handle, out, addresses)

    return call


def _enqueue(known: tuple[Any, ...], stream: int, out: Array, addresses: dict[str, int]) -> Array:
    device, run, layout = known
    if out is None:
        tensor = device.empty(layout)
        out, addresses["out"] = tensor.array, tensor.address
    run(stream, addresses)
    return out
