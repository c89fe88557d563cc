"""All that follows from a call's signature: validated, compiled and ready for its addresses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dragonrt.runtime import binding, checks, overlap
from dragonrt.runtime.binding import Values
from dragonrt.runtime.declaration import Declaration, NumberCheck, Slot
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import INT64
from dragonrt.runtime.foreign import Foreign
from dragonrt.runtime.layout import Array, Layout, Scalar, dense
from dragonrt.runtime.library import FACTS, Library, NotAnArrayError
from dragonrt.runtime.ordering import Borrowed, Ordering
from dragonrt.runtime.readers import refusal
from dragonrt.runtime.script import SCRATCH, SCRATCH_ALIGNMENT, Script
from dragonrt.runtime.streams import Stream


class Plan:
    def __init__(
        self,
        operation: Declaration[Any, Any],
        arguments: Sequence[Any],
        signature: Sequence[Any],
        options: Any,
    ) -> None:
        """`signature` starts with the facts of each argument that is given, and then, for each
        entry of `in_place`, whether its two arrays start at the same address.
        """
        self._operation, self._options = operation, options
        self.numbers: list[tuple[str, NumberCheck]] = []
        self._uploads: list[int] = []
        self._libraries: dict[int, Library] = {}
        self._borrowed: list[Borrowed] = []
        self._given, self.device = self._describe(arguments, signature)
        for index in self._uploads:
            self._on_host(index, arguments)
        x = operation.validated(self._given, options, on_host=self.device is None)
        # For each result: where it is among the arguments, and what to allocate if it is not.
        self._results = [
            (index, None) if index in self._libraries else (None, x[index])
            for index in range(operation.inputs, len(x))
        ]
        self.layouts = self._distinct(x, signature[FACTS * sum(map(bool, self._given)) :])
        written = [self.layouts[name] for name in operation.written if name in self.layouts]
        self.neighbours = overlap.neighbours(written, self.layouts.values()) if written else []
        if self.device is None:
            return
        for index in self._uploads:
            x[index] = dense(x[index].name, x[index].shape, INT64)
        script = Script(self.device.target)
        operation.launches(script, operation.arguments(*x), options)
        self._steps = binding.bind(self.device, script)
        self._alignment, size = script.scratch_alignment, script.scratch_bytes
        self._scratch_bytes = size and size + self._alignment - SCRATCH_ALIGNMENT
        self._ordering = Ordering(self.device, self._borrowed) if self._borrowed else None
        # The caller can keep CuPy's results for a graph of CuPy's, but not for another library's.
        lends_results = self._borrowed and any(new for _, new in self._results)
        self._needs_lasting_memory = bool(size or lends_results)

    def enqueue(
        self, device: Device, stream: int, arguments: Sequence[Any], values: Values
    ) -> list[Array]:
        """Memory that is freed on return stays valid for the work that is already on its stream."""
        if stream and self._needs_lasting_memory:
            device.check_memory_lasts(stream)
        if ordering := self._ordering:
            others = ordering.begin(stream, arguments, values)
        if self._uploads:
            _copies = self._upload(device, stream, arguments, values)
        results = []
        for index, new in self._results:
            if new is None:
                results.append(index and arguments[index])
            else:
                values[new.name], result = device.empty(new.shape, new.dtype)
                results.append(result)
        address = 0
        if self._scratch_bytes:
            address, _scratch = device.scratch(self._scratch_bytes)
            address += -address % self._alignment
        values[SCRATCH] = address
        for step in self._steps:
            step.enqueue(device, stream, values)
        if ordering:
            ordering.end(stream, others, values)
        return results

    def repeater(self, values: Values) -> Callable[[Stream], None] | None:
        """See `Operation.freeze`."""
        if self.device is None or self._borrowed:
            return None
        (launch,) = self._steps
        assert isinstance(launch, binding.BoundLaunch)
        return launch.repeater(self.device, values)

    def run_on_host(self, arguments: Sequence[Any], values: Values) -> list[Array]:
        operation = self._operation
        x: list[Any] = []
        for index, slot in enumerate(operation.slots):
            is_array = index in self._libraries
            x.append(self._on_host(index, arguments) if is_array else values.get(slot.name))
            if is_array and slot.name in operation.written:
                checks.writeable(slot.name, x[index].flags.writeable)
        computed = operation.on_host(operation.arguments(*x), self._options)
        results = []
        for (given, new), result in zip(self._results, computed, strict=True):
            array = np.empty(new.shape, new.dtype) if new else x[given] if given else None
            if array is not None:
                with np.errstate(over="ignore"):  # out of range becomes infinite, as on the GPU
                    array[...] = np.reshape(result, array.shape)
            results.append(array)
        return results

    def _describe(
        self, arguments: Sequence[Any], signature: Sequence[Any]
    ) -> tuple[Any, Device | None]:
        """The call's `Arguments`, and where its arrays are."""
        operation, devices, start = self._operation, {}, 0
        x: list[Any] = [None] * len(operation.slots)
        for index, argument in enumerate(arguments):
            slot = operation.slots[index]
            if argument is None:
                if slot.optional or index >= operation.inputs:
                    continue
                raise wrong_kind(slot, argument)
            facts, start = signature[start : start + FACTS], start + FACTS
            if (library := facts[0]) and slot.takes_array:
                self._libraries[index] = library
                try:
                    device, x[index] = library.describe(slot.name, facts)
                except NotAnArrayError:
                    raise wrong_kind(slot, argument) from None
                if device:
                    checks.aligned(x[index])
                if isinstance(library, Foreign):
                    written = slot.name in operation.written
                    self._borrowed.append(Borrowed(library, facts[1], index, slot.name, written))
                if device is None and slot.field in operation.uploads:
                    self._uploads.append(index)
                else:
                    devices[slot.name] = device
            elif not library and slot.takes_number:
                x[index] = Scalar(slot.name)
                check = operation.number_checks.get(slot.field, checks.finite_number)
                self.numbers.append((slot.name, check))
            else:
                raise wrong_kind(slot, argument)
        return operation.arguments(*x), checks.common_device(devices)

    def _distinct(self, x: list[Any], replacing: Sequence[bool]) -> dict[str, Layout]:
        """The given arrays. A result that replaces its input takes its place, in `x` too."""
        layouts = {x[index].name: x[index] for index in self._libraries}
        for (result, source), same in zip(
            self._operation.in_place.items(), replacing, strict=False
        ):
            if same:
                overlap.check_replaces(layouts[result], layouts[source])
                x[x.index(layouts.pop(source))] = layouts[result]
        return layouts

    def _on_host(self, index: int, arguments: Sequence[Any]) -> np.ndarray[Any, Any]:
        array = self._libraries[index].numpy_view(arguments[index])
        return self._operation.host_indices(array, self._given) if index in self._uploads else array

    def _upload(
        self, device: Device, stream: int, arguments: Sequence[Any], values: Values
    ) -> list[Array]:
        copies = []
        for index in self._uploads:
            name = self._operation.slots[index].name
            if device.is_capturing(stream):  # a replay would read host memory that is long gone
                raise ValueError(
                    f"{name}: expected a GPU array during graph capture, got one on the host"
                )
            values[name], copy = device.upload(self._on_host(index, arguments))
            copies.append(copy)
        return copies


def wrong_kind(slot: Slot, argument: object, reason: str = "") -> TypeError:
    if not slot.takes_number or (slot.takes_array and hasattr(argument, "shape")):
        return refusal(slot.name, argument, reason)
    expected = "a number or an array" if slot.takes_array else "a number"
    return TypeError(f"{slot.name}: expected {expected}, got {type(argument).__name__}")
