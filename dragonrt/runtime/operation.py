"""The one path from a call to its launches.

arguments -> readers -> signature -> cached plan -> allocate -> fill the holes -> launch
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

from dragonrt.runtime import overlap
from dragonrt.runtime.arch import Target, requested
from dragonrt.runtime.binding import Values
from dragonrt.runtime.cupy_device import current_gpu
from dragonrt.runtime.declaration import Arguments, Declaration, Options
from dragonrt.runtime.errors import GpuUnavailableError
from dragonrt.runtime.layout import Array
from dragonrt.runtime.library import NotAnArrayError
from dragonrt.runtime.plan import Plan, wrong_kind
from dragonrt.runtime.readers import READERS, Readers
from dragonrt.runtime.recording import RECORDINGS, keep_alive
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream

_MOST_PLANS = 1024  # of one operation


class Operation(Declaration[Arguments, Options]):
    """A family subclasses this, fills in the declaration, and calls `run` on one instance."""

    def __init__(self, **names: str) -> None:
        super().__init__(**names)
        self._names = [slot.name for slot in self.slots]
        self._in_place = list(self.in_place.items())
        self._plans: dict[Hashable, Plan] = {}
        self._last: tuple[list[Any], Any] = [], None  # a signature, and its plan

    def run(
        self,
        arguments: Sequence[Any],
        options: tuple[Any, ...] = (),
        stream: Stream = None,
        readers: Readers = READERS,
    ) -> list[Array]:
        """Both tuples are in the order of their declarations. The results may be left out."""
        plan, values = self.look_up(arguments, options, readers)
        device = plan.device
        if RECORDINGS:
            keep_alive(arguments)
        elif stream is None and device and (handle := device.current_stream()) is not None:
            return plan.enqueue(device, handle, arguments, values)
        if device is None:
            return plan.run_on_host(arguments, values)
        with device.on(stream) as handle:
            return plan.enqueue(device, handle, arguments, values)

    def freeze(
        self, arguments: Sequence[Any], options: tuple[Any, ...]
    ) -> Callable[[Stream], None] | None:
        """Repeats a call that is one launch and allocates nothing, at the least cost.

        None on the host, and for another library's arrays, which may move to other memory.
        """
        plan, values = self.look_up(arguments, options, READERS)
        return plan.repeater(values)

    def look_up(
        self, arguments: Sequence[Any], options: tuple[Any, ...], readers: Readers
    ) -> tuple[Plan, Values]:
        """The call's plan, and its addresses and numbers, all of them checked."""
        values: Values = {}
        signature: list[Any] = []
        known = readers.known
        try:
            for name, x in zip(self._names, arguments):  # noqa: B905
                if x is not None:
                    try:
                        values[name] = known[type(x)](x, signature)
                    except KeyError:
                        values[name] = readers.learn(type(x))(x, signature)
        except NotAnArrayError as error:
            raise wrong_kind(self.slots[self._names.index(name)], x, str(error)) from None
        for result, source in self._in_place:
            signature.append(result in values and values[result] == values.get(source))
        signature += *values, options, requested()
        last, plan = self._last  # comparing with one signature is quicker than hashing
        try:
            repeated = signature == last
        except ValueError:  # an array as an option, which the operation will refuse
            repeated = False
        if not repeated:
            plan = self._plan(arguments, signature, options)
            self._last = signature, plan
        for name, check in plan.numbers:
            values[name] = check(name, values[name])
        for written, others in plan.neighbours:
            address = values[written.name]
            for name, low, high in others:
                if low < address - values[name] < high:
                    overlap.check_apart(written, plan.layouts[name], address - values[name])
        return plan, values

    def _plan(
        self, arguments: Sequence[Any], signature: list[Any], options: tuple[Any, ...]
    ) -> Plan:
        key = tuple(signature)
        try:
            plan = self._plans.get(key)
        except TypeError:  # an option that cannot be hashed, which the operation will refuse
            plan = None
        if plan is None:
            plan = Plan(self, arguments, signature, self.options(*options))
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan


def precompile(write: Callable[[Target], Script]) -> None:
    """Compiles a script's kernels for the current GPU, if there is one."""
    with suppress(GpuUnavailableError):
        device = current_gpu()
        device.compile(write(device.target).configs, device.arch)
