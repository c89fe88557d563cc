"""CUDA graphs that own their memory."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dragonrt.runtime import driver, ordering
from dragonrt.runtime.cupy_device import CupyDevice, current_gpu
from dragonrt.runtime.install import require_cupy
from dragonrt.runtime.recording import RECORDINGS, Recording
from dragonrt.runtime.streams import LEGACY_STREAM, Stream


class Graph:
    """Recorded work. It keeps its arrays and allocations alive until it is closed or collected."""

    def __init__(self, device: CupyDevice) -> None:
        self._device = device
        self._stream_type = require_cupy().cuda.Stream
        self._borrows = False  # whether it has other libraries' arrays
        self._contents = _Contents(device)
        self._release = weakref.finalize(self, self._contents.release)
        self._release.atexit = False

    @property
    def closed(self) -> bool:
        """Whether `close`, or an exception in the capture, has ended it."""
        return not self._release.alive

    def launch(self, stream: Stream = None) -> None:
        """Enqueues a replay, on CuPy's current stream by default. It reads today's contents."""
        graph, device = self._contents.graph, self._device
        if graph is None:
            state = "is closed" if self.closed else "is still being captured"
            raise ValueError(f"launch: the graph {state}")
        ours = stream is None or (type(stream) is self._stream_type and device.owns(stream))
        if ours and not self._borrows and device.is_current():
            graph.launch(stream)
            return
        recording = self._contents.recording
        with device.on(stream) as handle:
            streams = *recording.streams, *(current() for current in recording.current_streams)
            others = ordering.joinable(device, handle, streams)
            for other in others:
                device.order(other, handle)
            graph.launch()
            for other in others:
                device.order(handle, other)

    def close(self) -> None:
        """Waits for its replays, then lets go of its memory. Closing twice is harmless."""
        if self._contents.recording in RECORDINGS:
            raise ValueError("close: the graph is still being captured")
        self._release()

    @contextmanager
    def _capture(self, stream: Any) -> Iterator[None]:
        cuda, contents = require_cupy().cuda, self._contents
        recording = contents.recording
        try:
            with stream, cuda.using_allocator(contents.pool.malloc), _under_way(recording):
                stream.begin_capture()
                try:
                    yield
                except BaseException:
                    with suppress(cuda.runtime.CUDARuntimeError):  # the error may have ended it
                        stream.end_capture()
                    raise
                contents.graph = stream.end_capture()
        except BaseException:
            self.close()
            raise
        self._borrows = bool(recording.streams or recording.current_streams)


class _Contents:
    """All that a graph owns. It outlives the Graph, to be released when that is collected."""

    def __init__(self, device: CupyDevice) -> None:
        self._device = device
        self.recording = Recording()
        self.graph: Any = None
        # CuPy's own pool would hand a freed temporary to another array, for replays to overwrite.
        self.pool: Any = require_cupy().cuda.MemoryPool()

    def release(self) -> None:
        """The collector may call this at any time, so it must not disturb anyone's capture."""
        with self._device.current(), driver.beside_captures():
            if self.graph is not None:
                # An upload waits for the graph's replays, on whichever streams they are. Waiting
                # for the whole card would break a capture.
                stream = require_cupy().cuda.Stream(non_blocking=True)
                self.graph.upload(stream)
                stream.synchronize()
                del stream
            self.graph = None
            self.recording.kept.clear()
            self.pool.free_all_blocks()
            self.pool = None


@contextmanager
def capture(stream: Stream = None) -> Iterator[Graph]:
    """Records the block's GPU work into a graph, without running it.

    Inside the block `stream` is current; by default it is a new non-blocking one. An exception
    ends the capture, closes the graph and leaves the stream usable.
    """
    cupy, device = require_cupy(), current_gpu()
    stream = cupy.cuda.Stream(non_blocking=True) if stream is None else device.cupy_stream(stream)
    if stream.ptr <= LEGACY_STREAM:
        raise ValueError("stream: expected one that can be captured, got the default stream")
    if stream.is_capturing():
        raise ValueError("stream: expected an idle one, got one that is already being captured")

    graph = Graph(device)
    with graph._capture(stream):  # noqa: SLF001
        yield graph


@contextmanager
def _under_way(recording: Recording) -> Iterator[None]:
    RECORDINGS.append(recording)
    try:
        yield
    finally:
        RECORDINGS.remove(recording)
