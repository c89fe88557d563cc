"""The frame of an operation that is a Script on the card and a function of arrays on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from dragonrt.ops import checks
from dragonrt.ops.host import deliver
from dragonrt.ops.script import Script
from dragonrt.runtime.arrays import ADAPTERS, RECORDINGS, Array, Layout, Tensor, as_tensor
from dragonrt.runtime.device import Device, Stream

NamedLayouts: TypeAlias = tuple[tuple[str, Layout], ...]  # hashable, for a cached plan


def take(required: dict[str, Array], **optional: Array) -> dict[str, Tensor]:
    """Those that are given, by name. `required` is used up, which saves every call a copy."""
    for name, array in optional.items():
        if array is not None:
            required[name] = array
    if not RECORDINGS:
        try:  # what `as_tensor` does for a known class, less a call for each array
            return {name: ADAPTERS[type(x)](x) for name, x in required.items()}
        except KeyError:
            pass
    return {name: as_tensor(name, x) for name, x in required.items()}


def layouts_of(tensors: Mapping[str, Tensor]) -> NamedLayouts:
    return tuple([(name, x.layout) for name, x in tensors.items()])


class Plan(NamedTuple):
    """What follows from a call's layouts and options alone."""

    device: Device | None
    results: Mapping[str, Layout | None]  # in the order returned; None if not wanted
    run: Callable[[int, dict[str, int]], None] | None

    @classmethod
    def of(
        cls,
        device: Device | None,
        results: Mapping[str, Layout | None],
        script: Callable[[Device], Script],
    ) -> "Plan":
        return cls(device, results, script(device).bind(device) if device else None)

    def execute(
        self, tensors: dict[str, Tensor], stream: Stream, on_host: Callable[..., Sequence[Array]]
    ) -> list[Array]:
        """Results that `tensors` lacks are allocated. `on_host` gets the arrays by name."""
        device = self.device
        if device is None or self.run is None:
            for name in self.results:
                checks.writeable(name, tensors.get(name))
            computed = on_host({name: x.array for name, x in tensors.items()})
            return [
                None
                if layout is None
                else deliver(result.reshape(layout.shape), tensors.get(name), layout.dtype)
                for (name, layout), result in zip(self.results.items(), computed, strict=True)
            ]
        addresses, results = {name: x.address for name, x in tensors.items()}, []
        with device.on(stream) as handle:
            for name, layout in self.results.items():
                result = layout and (tensors.get(name) or device.empty(layout))
                if result:
                    addresses[name] = result.address
                results.append(result and result.array)
            self.run(handle, addresses)
        return results
