"""Decoding calls are short and come in floods, so the host does as little as it can for each."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from dragonrt.ops.call import Plan
from dragonrt.runtime.arch import requested
from dragonrt.runtime.arrays import ALIGNMENT, RECORDINGS, Array
from dragonrt.runtime.device import Stream

_REMEMBERED_PLANS = 1024

# Takes the arrays by name, the options and the stream. Returns its plan and its result.
Careful: TypeAlias = Callable[[Mapping[str, Array], Any, Stream], tuple[Plan, Array]]


class Shortcut:
    """Runs an operation whose one result is "out". CuPy arrays that are laid out like those of an
    earlier call go straight to its plan; anything else takes the `careful` way."""

    def __init__(self, careful: Careful) -> None:
        self._careful = careful
        self._plans: dict[Hashable, tuple[Any, ...]] = {}

    def __call__(self, arrays: Mapping[str, Array], options: Any, stream: Stream) -> Array:
        facts, addresses = [options, requested()], {}
        try:
            for name, x in arrays.items():
                if x is not None:
                    memory = x.data
                    address = addresses[name] = memory.ptr
                    facts += (
                        name,
                        x.shape,
                        x.strides,
                        x.dtype,
                        address % ALIGNMENT,
                        memory.device_id,
                    )
            key = tuple(facts)
            known = self._plans.get(key)
        except (AttributeError, TypeError, ValueError):  # another kind of array, or a bad option
            return self._careful(arrays, options, stream)[1]

        out = arrays["out"]
        overlaps = out is not None and list(addresses.values()).count(addresses["out"]) > 1
        if known is None or overlaps or RECORDINGS:
            plan, result = self._careful(arrays, options, stream)
            if len(self._plans) >= _REMEMBERED_PLANS:
                self._plans.clear()
            if plan.device is not None and all(addresses.values()):  # an empty array has no device
                self._plans[key] = plan.device, plan.run, plan.results["out"]
            return result

        device, run, layout = known
        with device.on(stream) as handle:
            if out is None:
                tensor = device.empty(layout)
                out, addresses["out"] = tensor.array, tensor.address
            run(handle, addresses)
        return out
