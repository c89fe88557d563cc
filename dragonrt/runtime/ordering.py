"""Orders a call with the other libraries whose arrays it takes, and never waits on the host.

Each library's stream is waited for before the launches, and itself waits for them afterwards.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dragonrt.runtime import recording
from dragonrt.runtime.device import Device
from dragonrt.runtime.foreign import Foreign
from dragonrt.runtime.recording import RECORDINGS


class Borrowed(NamedTuple):
    """An argument that is another library's array."""

    library: Foreign
    card: int
    position: int
    name: str
    written: bool


class Ordering:
    def __init__(self, device: Device, borrowed: Sequence[Borrowed]) -> None:
        self._device = device
        ordered = [x for x in borrowed if x.library.stream_ordered]
        self._current_streams = {x.library.current_stream(x.card) for x in ordered}
        self._exports = [x.name for x in borrowed if not x.library.stream_ordered]
        self._written = [x for x in borrowed if x.written]

    def begin(self, stream: int, arguments: Sequence[Any], values: Mapping[str, Any]) -> list[int]:
        """Gives the other streams, for `end`. `values` has the arguments' addresses."""
        streams = [current() for current in self._current_streams]
        for name in self._exports:
            streams.append(values[name].stream)
        others = []
        if streams.count(stream) < len(streams):
            others = joinable(self._device, stream, streams)
        for library, _, position, name, _ in self._written:
            library.claim(name, arguments[position])
        if RECORDINGS and (graph := recording.current()):
            graph.current_streams.update(self._current_streams)
            graph.streams.update(values[name].stream for name in self._exports)
            graph.kept += [values[name] for name in self._exports]
        for other in others:
            self._device.order(other, stream)
        return others

    def end(self, stream: int, others: list[int], values: Mapping[str, Any]) -> None:
        for other in others:
            self._device.order(stream, other)
        if self._exports and not self._device.is_capturing(stream):
            self._device.hold(stream, [values[name] for name in self._exports])


def joinable(device: Device, stream: int, streams: Iterable[int]) -> list[int]:
    """Those with which `stream` must be ordered now.

    A graph that is being captured cannot wait for outside work. Its replays do that instead.
    """
    others = {*streams} - {stream}
    capturing = [other for other in others if device.is_capturing(other)]
    if device.is_capturing(stream):
        return capturing
    if capturing:
        raise ValueError(
            "stream: expected the one on which the arrays' library is capturing a graph, which "
            "would otherwise lack this work. Inside torch.cuda.graph, use dragonrt.torch"
        )
    return list(others)
