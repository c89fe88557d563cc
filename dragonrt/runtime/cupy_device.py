"""The real `Device`: CuPy for memory and compilation, the driver's own call for launches."""

import functools
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dragonrt.runtime import cupy_module, driver, recording
from dragonrt.runtime.arch import HOPPER
from dragonrt.runtime.device import Device, Function, LaunchSizes
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.install import require_cupy
from dragonrt.runtime.layout import Array, Shape
from dragonrt.runtime.params import TensorMapShape
from dragonrt.runtime.recording import RECORDINGS
from dragonrt.runtime.render import Program, render_text
from dragonrt.runtime.streams import LEGACY_STREAM, Stream, stream_handle

_CLUSTER_PROBE = 'extern "C" __global__ void __cluster_dims__(4, 1, 1) cluster_probe(int) {}'


class _Handle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class _Scope:
    """Switches context and stream only where they differ, as they seldom do."""

    __slots__ = ("_context", "_device", "_stream")

    def __init__(self, device: "CupyDevice", stream: Stream) -> None:
        self._device = device
        self._stream = stream
        self._context: AbstractContextManager[None] | None = None

    def __enter__(self) -> int:
        device = self._device
        if not device.is_current():
            self._context = device.current()
            self._context.__enter__()
        try:
            if self._stream is None:
                stream = device.cuda.get_current_stream(device.index)
            else:
                stream = self._stream = device.cupy_stream(self._stream)
            # Work on another stream would run at once, and be missing from the graph's replays.
            if RECORDINGS and recording.current() and not device.is_capturing(stream.ptr):
                raise ValueError("stream: expected one that is being captured, inside `capture`")
            if self._stream is not None:
                stream.__enter__()
        except BaseException:
            self._stream = None
            self.__exit__()
            raise
        return int(stream.ptr)

    def __exit__(self, *error: object) -> None:
        if self._stream is not None:
            self._stream.__exit__(*error)
        if self._context is not None:
            self._context.__exit__(None, None, None)


class CupyDevice(Device):
    def __init__(self, index: int) -> None:
        self._cupy = require_cupy()
        self.cuda = self._cupy.cuda
        self.index = index
        self.card = driver.card(index)
        super().__init__(f"GPU {index}", self.card.capability, self.card.sm_count)
        self._own_ids = index, -1  # default and foreign streams have no device
        self._context = -1  # until the card is used: a context takes hundreds of megabytes
        self._current_context = self.cuda.driver.ctxGetCurrent
        self._current_stream = self.cuda.get_current_stream
        self._ndarray, self._alloc = self._cupy.ndarray, self.cuda.alloc
        self._tensor_map = functools.lru_cache(maxsize=1024)(driver.TensorMapEncoder())
        self._holder = ThreadPoolExecutor(1, "dragonrt")

    def on(self, stream: Stream) -> _Scope:
        return _Scope(self, stream)

    def current(self) -> AbstractContextManager[None]:
        """Makes this card the thread's current one."""
        if self._context < 0:
            self._context = driver.primary_context(self.index)
        return driver.pushed(self._context)

    def is_current(self) -> bool:
        """Comparing contexts, not devices, also catches a new thread that has none yet."""
        return self._current_context() == self._context  # type: ignore[no-any-return]

    def current_stream(self) -> int | None:
        if self._current_context() == self._context:
            return self._current_stream(self.index).ptr  # type: ignore[no-any-return]
        return None

    def owns(self, stream: Any) -> bool:
        return stream.device_id in self._own_ids

    def cupy_stream(self, stream: Stream) -> Any:
        if not isinstance(stream, (self.cuda.Stream, self.cuda.ExternalStream)):
            return self.cuda.Stream.from_external(_Handle(stream_handle(stream)))
        if not self.owns(stream):
            raise ValueError(f"stream: expected one on {self}, got one on GPU {stream.device_id}")
        return stream

    def repeater(
        self, function: Function, sizes: LaunchSizes, pdl: bool, arguments: bytes
    ) -> Callable[[Stream], None]:
        assert isinstance(function, cupy_module.CupyFunction)
        carefully = super().repeater(function, sizes, pdl, arguments)
        index, context, own_ids = self.index, self._context, self._own_ids
        current_stream, current_context = self._current_stream, self._current_context
        stream_type = self.cuda.Stream
        by_stream: dict[int, Callable[[], int]] = {}

        def enqueue(stream: Stream) -> None:
            if stream is None:
                stream = current_stream(index)
            ours = type(stream) is stream_type and stream.device_id in own_ids
            if not ours or RECORDINGS or current_context() != context:
                carefully(stream)
                return
            try:
                frozen = by_stream[stream.ptr]
            except KeyError:
                frozen = by_stream[stream.ptr] = function.frozen(sizes, pdl, stream.ptr, arguments)
            if status := frozen():
                raise function.failure(status)

        return enqueue

    def empty(self, shape: Shape, dtype: DType) -> tuple[int, Array]:
        x = self._ndarray(shape, dtype)
        return x.data.ptr, x

    def scratch(self, size: int) -> tuple[int, object]:
        memory = self._alloc(size)  # which is cheaper than an array
        return memory.ptr, memory

    def upload(self, host: np.ndarray[Any, Any]) -> tuple[int, Array]:
        x = self._cupy.asarray(host)
        return x.data.ptr, x

    def is_capturing(self, stream: int) -> bool:
        return stream > LEGACY_STREAM and bool(self.cuda.runtime.streamIsCapturing(stream))

    def check_memory_lasts(self, stream: int) -> None:
        if self.is_capturing(stream) and not recording.current():
            raise ValueError(
                "stream: it is capturing a graph that would not keep this call's memory. Use "
                "dragonrt.capture or, inside torch.cuda.graph, dragonrt.torch"
            )

    def order(self, first: int, then: int) -> None:
        event = self.cuda.Event(disable_timing=True)
        self.cuda.runtime.eventRecord(event.ptr, first)
        self.cuda.runtime.streamWaitEvent(then, event.ptr)

    def hold(self, stream: int, objects: object) -> None:
        event = self.cuda.Event(block=True, disable_timing=True)
        self.cuda.runtime.eventRecord(event.ptr, stream)
        self._holder.submit(self._let_go, [event, objects])

    def _let_go(self, held: list[Any]) -> None:
        """On a thread of its own, so that the memory goes as soon as it can."""
        with self.current(), driver.beside_captures():
            held[0].synchronize()
            held.clear()

    def tensor_map(self, address: int, shape: TensorMapShape) -> "array[int]":
        return self._tensor_map(address, shape)

    def clusters_of_four(self) -> int:
        return self._clusters_of_four

    @functools.cached_property
    def _clusters_of_four(self) -> int:
        """The driver tells only for a given kernel, so this compiles an empty one."""
        (probe,) = self.functions(render_text(_CLUSTER_PROBE, HOPPER, {})).values()
        assert isinstance(probe, cupy_module.CupyFunction)
        with self.current(), driver.beside_captures():
            return probe.resident_clusters(4)

    def load(self, program: Program) -> dict[str, Function]:
        with self.current(), driver.beside_captures():
            return cupy_module.load(program, self.card)


gpu = functools.cache(CupyDevice)


def current_gpu() -> CupyDevice:
    """Raises GpuUnavailableError where the GPU cannot be used."""
    return gpu(require_cupy().cuda.runtime.getDevice())
