"""CUDA graphs that own their memory."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dragonrt.runtime.cupy_device import CupyDevice, current_gpu
from dragonrt.runtime.install import require_cupy
from dragonrt.runtime.recording import RECORDINGS
from dragonrt.runtime.streams import Stream

_DEFAULT_STREAMS = (0, 1)  # both handles of the legacy one, which CUDA cannot capture

# The memory of graphs that ended during a capture, which waiting for the card would break.
_postponed: list[tuple[CupyDevice, Any, list[object]]] = []


class Graph:
    """Recorded work. It keeps its arrays and allocations alive until it is closed or collected."""

    def __init__(self, device: CupyDevice) -> None:
        self._device = device
        self._stream_type = require_cupy().cuda.Stream
        self._replay: Any = None
        # CuPy's own pool would hand a freed temporary to another array, for replays to overwrite.
        self._pool: Any = require_cupy().cuda.MemoryPool()
        self._owned: list[object] = []
        self._release = weakref.finalize(self, _release, device, self._pool, self._owned)
        self._release.atexit = False

    @property
    def closed(self) -> bool:
        """Whether `close`, or an exception in the capture, has ended it."""
        return not self._release.alive

    def launch(self, stream: Stream = None) -> None:
        """Enqueues a replay, on CuPy's current stream by default. It reads today's contents."""
        replay = self._replay
        if replay is None:
            state = "is closed" if self.closed else "is still being captured"
            raise ValueError(f"launch: the graph {state}")
        ours = stream is None or (type(stream) is self._stream_type and self._device.owns(stream))
        if ours and self._device.is_current():
            replay(stream)
        else:
            with self._device.on(stream):
                replay()

    def close(self) -> None:
        """Waits for the card, then lets go of the graph's memory. Closing twice is harmless."""
        if self._replay is None and any(owned is self._owned for _, owned in RECORDINGS):
            raise ValueError("close: the graph is still being captured")
        self._replay = self._pool = None
        self._release()

    @contextmanager
    def _capture(self, stream: Any) -> Iterator[None]:
        cuda = require_cupy().cuda
        try:
            with stream, cuda.using_allocator(self._pool.malloc), _recording(self._owned):
                stream.begin_capture()
                try:
                    yield
                except BaseException:
                    with suppress(cuda.runtime.CUDARuntimeError):  # the error may have ended it
                        stream.end_capture()
                    raise
                recorded = stream.end_capture()
        except BaseException:
            self.close()
            raise
        self._owned.append(recorded)
        self._replay = recorded.launch


@contextmanager
def capture(stream: Stream = None) -> Iterator[Graph]:
    """Records the block's GPU work into a graph, without running it.

    Inside the block `stream` is current; by default it is a new non-blocking one. An exception
    ends the capture, closes the graph and leaves the stream usable.
    """
    cupy, device = require_cupy(), current_gpu()
    stream = cupy.cuda.Stream(non_blocking=True) if stream is None else device.cupy_stream(stream)
    if stream.ptr in _DEFAULT_STREAMS:
        raise ValueError("stream: expected one that can be captured, got the default stream")
    if stream.is_capturing():
        raise ValueError("stream: expected an idle one, got one that is already being captured")

    graph = Graph(device)
    with graph._capture(stream):  # noqa: SLF001
        yield graph


@contextmanager
def _recording(owned: list[object]) -> Iterator[None]:
    RECORDINGS.append((threading.get_ident(), owned))
    try:
        yield
    finally:
        RECORDINGS[:] = [other for other in RECORDINGS if other[1] is not owned]
        _release_postponed()


def _release(device: CupyDevice, pool: Any, owned: list[object]) -> None:
    _postponed.append((device, pool, owned))
    _release_postponed()


def _release_postponed() -> None:
    cuda = require_cupy().cuda
    while _postponed and not RECORDINGS and not cuda.get_current_stream().is_capturing():
        device, pool, owned = _postponed.pop()
        # A replay may still be running, on any stream, and using these arrays.
        with cuda.Device(device.index) as card:
            card.synchronize()
            owned.clear()
            pool.free_all_blocks()
